#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "driver/driver.hpp"

namespace gpuheap {

// Records fences for a caller that must not wait: an allocation, or whoever holds a heap's lock.
//
// CUDA makes a thread wait for as long as the queue that it records on is full, and that queue may
// stand behind a long kernel, or behind a callback that needs the caller. So a thread of our own
// makes the call. A fence that is recorded late only covers more work.
class FenceRecorder {
 public:
  explicit FenceRecorder(Driver& driver) : driver_(driver) {}

  // As the driver's calls of these names, in the primary context, but they return at once. The
  // result turns out `lost` if there was no fence to be had, and `passed` throws the call's error.
  std::unique_ptr<Fence> fence(StreamHandle stream);
  std::unique_ptr<Fence> fence_device();  // Null while a capture is known to be open.

  [[nodiscard]] bool busy() const { return finished_ < submitted_; }
  // Gives the fences that were asked for so far a few milliseconds to be recorded.
  void await_briefly();

  // A stream may be destroyed only while no thread is about to record a fence on it.
  using Lease = std::shared_ptr<void>;
  [[nodiscard]] Lease lease_streams() const { return leases_; }
  [[nodiscard]] bool streams_are_leased() const { return leases_.use_count() > 1; }

 private:
  struct Job;
  class LateFence;

  std::unique_ptr<Fence> submit(std::function<std::unique_ptr<Fence>()> record);
  void serve();

  Driver& driver_;
  Lease leases_ = std::make_shared<char>();
  std::mutex mutex_;
  std::condition_variable has_jobs_;
  std::deque<std::weak_ptr<Job>> jobs_;
  bool serving_ = false;
  std::atomic<std::uint64_t> submitted_{0};
  std::atomic<std::uint64_t> finished_{0};
  std::atomic<bool> held_up_{false};  // An earlier call has not returned, so waiting is no use.
};

}  // namespace gpuheap
