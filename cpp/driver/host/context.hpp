#pragma once

#include <atomic>
#include <functional>
#include <utility>

#include "base/calling_thread.hpp"
#include "base/error.hpp"
#include "driver/host/queues.hpp"

namespace gpuheap {

// What the parts of a host device share: its queues, and the count of driver calls by which a test
// makes a chosen call fail.
class HostContext {
 public:
  // Every call of the driver's interfaces begins with this, which throws if that call is to fail.
  // Returns the queues, for the calls that need them.
  HostQueues& begin_call() {
    HostFunction::forbid("call the driver");
    const bool armed = calls_until_event_.load(std::memory_order_relaxed) > 0;
    // The event may set the next one.
    if (armed && --calls_until_event_ == 0) std::exchange(event_, nullptr)();
    throw_if_lost();
    return *queues_;
  }

  void throw_if_lost() const {
    if (queues_->abandoned()) throw Error("The host driver lost its context on request.");
  }

  // See `HostDriver::before_call`.
  long before_call(long n, std::function<void()> event) {
    const long still_to_go = std::max(calls_until_event_.exchange(0), 0L);
    if (n <= 0) return still_to_go;
    event_ = std::move(event);
    calls_until_event_ = n;
    return still_to_go;
  }

  HostQueues& queues() { return *queues_; }
  void restart_after_fork() { queues_ = new HostQueues; }

 private:
  HostQueues* queues_ = new HostQueues;  // Never deleted, because its workers are detached.
  std::atomic<long> calls_until_event_{0};
  std::function<void()> event_;
};

}  // namespace gpuheap
