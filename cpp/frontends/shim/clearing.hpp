#pragma once

#include <atomic>
#include <mutex>

#include "driver/streams.hpp"
#include "heap/heap.hpp"

namespace gpuheap::shim {

// The program has queued work, which may have written to any of its blocks.
void note_work();

// CUDA does not promise that cudaMalloc gives zeros. But it does for all memory that it has just
// taken from the device, and programs that forget to clear a buffer work because of that.
class Clearing {
 public:
  // Makes a new block read as zeros. False if the device was too busy to do that soon, since the
  // program's kernels may be waiting for this very call to return. The fill is then still queued.
  bool clear(Heap& heap, Span block);
  bool is_held_up(Driver& driver);  // Whether such a fill has still not run.
  void forget_stream();             // Its context has been destroyed.

 private:
  [[nodiscard]] bool is_known_to_be_clear(const Stats& now, Span block) const;

  std::mutex mutex_;
  std::atomic<bool> timed_out_{false};
  StreamHandle stream_ = kDefaultStream;
  // The latest block that was clear, and how things stood then.
  Span latest_;
  std::uint64_t work_ = 0;
  std::uint64_t allocations_ = 0;
  std::uint64_t mapping_calls_ = 0;
};

}  // namespace gpuheap::shim
