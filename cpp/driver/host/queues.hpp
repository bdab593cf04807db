#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "driver/streams.hpp"

namespace gpuheap {

// A device's streams, made of threads. A stream is a queue that a worker drains, and a fence is a
// position in it. Captures follow CUDA's rules, so that breaking one shows without a GPU.
class HostQueues {
 public:
  using Function = std::function<void()>;

  // Records no work. What matters to a heap is how long a capture and its graph last.
  struct Graph {
    CaptureId id = 0;
    bool invalidated = false;
  };

  StreamHandle create();
  void destroy(StreamHandle stream);
  StreamId id(StreamHandle stream);
  void call(StreamHandle stream, Function function);
  void run(StreamHandle stream, Function device_work);  // A capture swallows it.
  void synchronize(StreamHandle stream);
  bool idle(StreamHandle stream);
  std::unique_ptr<Fence> fence(StreamHandle stream);
  std::unique_ptr<Fence> fence_all();
  std::shared_ptr<Fence> mark(StreamHandle stream);

  std::size_t count();  // Of the streams that were created and not destroyed.
  // From now on, work that has not begun is skipped.
  void abandon_work() { abandoned_ = true; }
  [[nodiscard]] bool abandoned() const { return abandoned_; }

  void begin_capture(StreamHandle stream);
  std::shared_ptr<Graph> end_capture(StreamHandle stream);  // Throws if it was invalidated.
  CaptureId capture_id(StreamHandle stream);
  std::unique_ptr<CaptureWatch> watch_capture(StreamHandle stream);

 private:
  static constexpr std::uint64_t kNobodyWaits = ~std::uint64_t{0};

  struct Queue {
    StreamId id = 0;
    std::deque<Function> waiting;
    std::uint64_t queued = 0;
    std::uint64_t done = 0;
    std::shared_ptr<Graph> capture;
    // Waking every waiter after every function would cost more than the functions do.
    std::uint64_t first_awaited = kNobodyWaits;
    std::condition_variable progress;
  };
  class Positions;
  class Watch;

  // These four are called with the mutex held.
  std::shared_ptr<Queue> find(StreamHandle stream);
  std::shared_ptr<Queue> find_uncaptured(StreamHandle stream);
  void enqueue(const std::shared_ptr<Queue>& queue, Function function);
  static void await(std::unique_lock<std::mutex>& lock, std::shared_ptr<Queue> queue,
                    std::uint64_t position);

  void drain(const std::shared_ptr<Queue>& queue);

  std::mutex mutex_;
  std::map<StreamHandle, std::shared_ptr<Queue>> streams_;
  std::vector<std::shared_ptr<Queue>> busy_;  // Those with a worker, destroyed ones too.
  std::atomic<bool> abandoned_{false};
};

}  // namespace gpuheap
