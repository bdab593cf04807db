#pragma once

#include "check/cuda/operand_table.hpp"
#include "record/work_observer.hpp"

namespace gpuheap {

// A call may name a stream or a context of any device, whichever is current. Null is the current
// one.
Driver& device_of_context(Address context);
Driver& device_of_stream(StreamHandle stream);

// A call of the CUDA driver. CUPTI shows it twice: before the driver has it, and when it is over.
struct CudaCall {
  WorkObserver& observer;
  const void* arguments;  // A struct with a member for each parameter, in their order.
  const char* symbol;
  bool per_thread;  // Whether a null stream means the calling thread's own.
  bool over;
  bool succeeded;

  // The `index`th argument, where those before it are all of eight bytes.
  template <class Value = Address>
  [[nodiscard]] Value argument(std::size_t index) const {
    return *reinterpret_cast<const Value*>(static_cast<const Address*>(arguments) + index);
  }
  [[nodiscard]] Queue queue(StreamHandle stream) const {
    return {&device_of_stream(stream), resolve_default(stream, per_thread)};
  }
};

// A decoder tells the observer what a call means. Tables name calls without "_ptsz" or "_ptds".
using CallDecoder = void (*)(const CudaCall& call);
using CallTable = std::initializer_list<std::pair<std::string_view, CallDecoder>>;
extern const CallTable kWorkCalls;
extern const CallTable kOrderCalls;
void decode_graph_edit(const CudaCall& call);
void tell_host(const CudaCall& call, Signal signal);  // For a call that takes its stream first.

bool can_describe_kernels();  // Drivers before CUDA 12.4 do not tell a kernel's parameters.

// Describes the launch in `work`, and adds to `words` each word of its arguments that may be a
// pointer. `handle` is a CUfunction or a CUkernel. The driver's answers are kept until
// `forget_kernels`.
void read_launch(Address handle, const char* symbol, Grid grid, void** arguments, void** extra,
                 Work& work, std::vector<Word>& words);
void forget_kernels();

// False on the host driver, whose streams never wait for each other unasked.
bool joins_default_stream(Queue queue);
inline CaptureId capture_on(Queue queue) {
  return queue.device->streams().capture_id(queue.stream);
}

}  // namespace gpuheap
