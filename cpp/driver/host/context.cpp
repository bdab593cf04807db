#include "driver/host/context.hpp"

#include <utility>

#include "base/calling_thread.hpp"
#include "base/error.hpp"

namespace gpuheap {

HostQueues& HostContext::begin_call() {
  HostFunction::forbid("call the driver");
  const bool armed = calls_until_event_.load(std::memory_order_relaxed) > 0;
  if (armed && --calls_until_event_ == 0) std::exchange(event_, nullptr)();  // It may set the next.
  throw_if_lost();
  return *queues_;
}

void HostContext::throw_if_lost() const {
  if (queues_->abandoned()) throw Error("The host driver lost its context on request.");
}

long HostContext::before_call(long n, std::function<void()> event) {
  const long still_to_go = std::max(calls_until_event_.exchange(0), 0L);
  if (n <= 0) return still_to_go;
  event_ = std::move(event);
  calls_until_event_ = n;
  return still_to_go;
}

}  // namespace gpuheap
