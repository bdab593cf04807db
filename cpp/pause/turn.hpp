#pragma once

#include <list>
#include <mutex>

#include "base/threads.hpp"
#include "heap/moving.hpp"
#include "pause/standstill.hpp"
#include "runtime/runtime.hpp"

namespace gpuheap {

// What a pause has done, in bytes.
struct Paused {
  std::size_t saved_bytes = 0;
  std::size_t dropped_bytes = 0;
  std::size_t shared_bytes = 0;   // These stay, since another process or a network card has them.
  std::size_t outside_bytes = 0;  // These stay, since they are not on a heap's pages.
};

// Whether to keep the host memory of a pause for the next one. Empty leaves it to gpuheap.
using KeepHostMemory = std::optional<bool>;

// The right to move pages, which one thread has at a time. The gate is shut while it lasts.
// A thread must drop the GIL first, since those that wait at the gate may have it.
class Turn {
 public:
  using Choice = std::function<Whereabouts(Heap& heap, Address home, const PageTable::Entry& page)>;

  explicit Turn(Runtime::Heaps heaps);
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn();

  Standstill& standstill() { return *standstill_; }
  [[nodiscard]] const Runtime::Heaps& heaps() const { return heaps_; }

  // These two need a standstill. If the first throws, it has changed nothing, or has undone it.
  Paused pause(const Choice& choose);
  // Takes the memory that the pages need on their devices, or throws `OutOfMemory`.
  void prepare_resume(const std::function<bool(Heap&, Address, const PageTable::Entry&)>& resumes);
  void finish_resume(KeepHostMemory keep);
  static void require_unwritten_stand_ins();

  // For any other change. The caller knows whether that needs a standstill.
  void move(const Choice& choose);

  static void restart_in_child();

 private:
  void prepare(const Choice& choose);
  void release_idle_memory();

  NoSignals no_signals_;  // A handler that calls CUDA would find the pages half moved.
  gate::Bypass bypass_;
  std::unique_lock<std::mutex> lock_;
  Runtime::Heaps heaps_;
  std::unique_ptr<Standstill> standstill_;
  std::list<Move> moves_;
  std::map<const Heap*, std::size_t> paused_before_;
};

// The heaps that are open: all that a pause of the whole job moves.
Runtime::Heaps open_heaps();
std::vector<int> gpus_with_heaps();

}  // namespace gpuheap
