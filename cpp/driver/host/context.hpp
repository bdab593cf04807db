#pragma once

#include <atomic>
#include <functional>

#include "driver/host/queues.hpp"

namespace gpuheap {

// What the parts of a host device share: its queues, and the count of driver calls by which a test
// makes a chosen call fail.
class HostContext {
 public:
  // Every call of the driver's interfaces begins with this, which throws if that call is to fail.
  // Returns the queues, for the calls that need them.
  HostQueues& begin_call();
  void throw_if_lost() const;

  long before_call(long n, std::function<void()> event);  // See `HostDriver::before_call`.
  HostQueues& queues() { return *queues_; }
  void restart_after_fork() { queues_ = new HostQueues; }

 private:
  HostQueues* queues_ = new HostQueues;  // Never deleted, because its workers are detached.
  std::atomic<long> calls_until_event_{0};
  std::function<void()> event_;
};

}  // namespace gpuheap
