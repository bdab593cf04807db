#pragma once

// From a call of the CUDA driver, as CUPTI shows it, to what a work observer hears.

#include "record/work_observer.hpp"

namespace gpuheap {

// Each call is shown twice: before the driver has it, and when it is over.
struct CudaCall {
  WorkObserver& observer;
  const void* arguments;  // A struct with a member for each parameter, in their order.
  const char* symbol;
  bool per_thread;  // A null stream is the calling thread's own.
  bool over;
  bool succeeded;

  // The `index`th argument, where those before it are all of eight bytes.
  template <class Value = Address>
  [[nodiscard]] Value argument(std::size_t index) const {
    return *reinterpret_cast<const Value*>(static_cast<const Address*>(arguments) + index);
  }
  [[nodiscard]] Queue queue(StreamHandle stream) const {
    return {&current_device(DriverKind::Cuda), resolve_default(stream, per_thread)};
  }
};

struct WatchedCall {
  void (*tell)(const CudaCall& call) = nullptr;  // Null for a call that is of no interest.
  bool per_thread = false;
};

WatchedCall watched_call_named(std::string_view name);

// By a call's name without "_ptsz" or "_ptds".
using CallTable = std::initializer_list<std::pair<std::string_view, decltype(WatchedCall::tell)>>;
extern const CallTable kCallsThatQueueWork;

}  // namespace gpuheap
