// Decodes the calls that order work, end a stream or free memory, and those on graphs.

#include "base/error.hpp"
#include "base/lazy.hpp"
#include "check/cuda/call.hpp"
#include "driver/cuda/api.hpp"
#include "driver/gpus.hpp"

namespace gpuheap {
namespace {

using Call = const CudaCall&;

// Events and waits in a capture are part of its graph, and order nothing now.
bool is_captured(Queue queue) { return capture_on(queue) != kNoCapture; }

void record_event(Call call) {
  const Queue queue = call.queue(call.argument(1));
  if (call.succeeded && !is_captured(queue)) call.observer.recorded(call.argument(0), queue);
}

// With a flag, a graph records or awaits an event that streams outside it can use.
void note_external_event(Call call) {
  if (call.succeeded && call.argument<unsigned>(2) != 0) {
    call.observer.has_hidden_order(call.queue(kEveryStream));
  }
}

void wait_for_event(Call call) {
  const Queue queue = call.queue(call.argument(0));
  if (call.succeeded && !is_captured(queue)) call.observer.waits_for(call.argument(1), queue);
  note_external_event(call);
}

void tell_of_wait(Call call, Queue queue) {
  if (!call.over) call.observer.recorded(this_threads_event(), queue);
  if (call.succeeded) call.observer.saw_done(this_threads_event());
}

void wait_for_stream(Call call) {
  const Queue queue = call.queue(call.argument(0));
  if (call.over || !is_captured(queue)) tell_of_wait(call, queue);
}

void wait_for_device(Call call) { tell_of_wait(call, call.queue(kEveryStream)); }

// For a call that takes a context first.
Queue all_of_context(Call call) { return {&device_of_context(call.argument(0)), kEveryStream}; }

template <std::size_t kEvent>
void see_event(Call call) {
  if (call.succeeded) call.observer.saw_done(call.argument(kEvent));
}

void await_event(Call call) {
  if (!call.over) call.observer.will_await_event();
  see_event<0>(call);
}

void free_memory(Call call) {
  if (!call.over) call.observer.driver_will_free(call.argument(0));
}

// CUDA waits for the device before it lets go of pinned memory.
void unpin(Call call) {
  if (call.argument(0) == 0) return;
  if (!call.over) call.observer.will_unpin(call.argument(0));
  wait_for_device(call);
}

template <bool kManaged>
void take_memory(Call call) {
  if (call.succeeded) call.observer.driver_gave_memory(kManaged);
}

// XLA frees a block once a host function on another stream has said that its transfer is done.
void queue_host_function(Call call) {
  call.observer.will_queue_host_function();
  tell_host(call, {Signal::Kind::Function});
}

// Captures and graphs.

// The count rises before a capture begins, so that no fence of the checker's lands in it.
void begin_capture(Call call) {
  if (!call.succeeded) call.observer.count_captures(call.over ? -1 : 1);
}

void end_capture(Call call) {
  thread_local CaptureId capture = kNoCapture;
  const Queue queue = call.queue(call.argument(0));
  if (!call.over) {
    capture = capture_on(queue);
    return;
  }
  // A call from the wrong thread or on the wrong stream fails, and the capture then goes on.
  if (capture == kNoCapture || capture_on(queue) != kNoCapture) return;
  const auto* graph = call.argument<const Address*>(1);
  if (call.succeeded && graph != nullptr && *graph != 0) call.observer.graph_made(*graph, capture);
  call.observer.graph_made(capture, 0);
  call.observer.count_captures(-1);
}

void derive_graph(Call call) {
  if (call.succeeded) call.observer.graph_made(*call.argument<const Address*>(0), call.argument(1));
}

void update_graph(Call call) {
  if (call.succeeded) call.observer.graph_made(call.argument(0), call.argument(1));
}

// A graph that was moved into another goes with that one, and a new graph may get its handle.
void create_graph(Call call) {
  if (call.succeeded) call.observer.graph_made(*call.argument<const Address*>(0), 0);
}

void destroy_graph(Call call) {
  if (!call.over) call.observer.graph_made(call.argument(0), 0);
}

}  // namespace

Driver& device_of_context(Address context) {
  auto* named = static_cast<CUcontext>(pointer_to(context));
  CUcontext current = nullptr;
  if (named != nullptr) cuda().cuCtxGetCurrent(&current);
  const bool is_pushed = named != current && cuda().cuCtxPushCurrent(named) == CUDA_SUCCESS;
  const Rollback pop([&] {
    if (is_pushed) cuda().cuCtxPopCurrent(&named);
  });
  return current_device(DriverKind::Cuda);
}

Driver& device_of_stream(StreamHandle stream) {
  static constinit Lazy<bool> has_several;
  CUcontext own = nullptr;
  if (stream > kPerThreadStream && stream != kEveryStream &&
      has_several.get([] { return started_gpu_count() > 1; })) {
    cuda().cuStreamGetCtx(native(stream), &own);
  }
  return device_of_context(address_of(own));
}

void decode_graph_edit(Call call) {
  if (call.succeeded) call.observer.graph_made(0, 0);
}

// It counts from the start of the call, since the stream may tell before the call has returned.
void tell_host(Call call, Signal signal) {
  if (call.over) return;
  const Queue queue = call.queue(call.argument(0));
  signal.capture = capture_on(queue);
  call.observer.will_signal(queue, signal);
}

bool joins_default_stream(Queue queue) {
  if (kind_of(*queue.device) != DriverKind::Cuda) return false;
  if (queue.stream <= kPerThreadStream) return true;
  using AskFlags = decltype(&cuStreamGetFlags);
  static constinit Lazy<AskFlags> call;
  const AskFlags ask =
      call.get([] { return reinterpret_cast<AskFlags>(optional_cuda_call("cuStreamGetFlags")); });
  unsigned flags = CU_STREAM_NON_BLOCKING;
  ask(native(queue.stream), &flags);
  return (flags & CU_STREAM_NON_BLOCKING) == 0;
}

const CallTable kOrderCalls{
    {"cuEventRecord", record_event},
    {"cuEventRecordWithFlags",
     [](Call call) {
       record_event(call);
       note_external_event(call);
     }},
    {"cuStreamWaitEvent", wait_for_event},
    {"cuCtxRecordEvent",
     [](Call call) {
       if (call.succeeded) call.observer.recorded(call.argument(1), all_of_context(call));
     }},
    {"cuCtxWaitEvent",
     [](Call call) {
       if (call.succeeded) call.observer.waits_for(call.argument(1), all_of_context(call));
     }},
    {"cuEventQuery", see_event<0>},
    {"cuEventSynchronize", await_event},
    {"cuEventElapsedTime", see_event<2>},
    {"cuEventElapsedTime_v2", see_event<2>},
    {"cuStreamQuery", wait_for_stream},
    {"cuStreamSynchronize", wait_for_stream},
    {"cuCtxSynchronize", wait_for_device},
    {"cuCtxSynchronize_v2", [](Call call) { tell_of_wait(call, all_of_context(call)); }},
    {"cuMemFree_v2",
     [](Call call) {
       free_memory(call);
       // It waits for the device, except with null, which libraries pass only to start CUDA.
       if (call.argument(0) != 0) wait_for_device(call);
     }},
    {"cuMemFreeAsync", free_memory},
    {"cuMemFreeHost", unpin},
    {"cuMemHostUnregister", unpin},
    {"cuMemAllocManaged", take_memory<true>},
    {"cuMemAlloc_v2", take_memory<false>},
    {"cuMemAllocPitch_v2", take_memory<false>},
    {"cuMemAllocAsync", take_memory<false>},
    {"cuMemAllocFromPoolAsync", take_memory<false>},
    {"cuMemCreate", take_memory<false>},
    {"cuStreamDestroy_v2",
     [](Call call) {
       if (!call.over) call.observer.will_destroy(call.queue(call.argument(0)));
     }},
    {"cuLaunchHostFunc", queue_host_function},
    {"cuLaunchHostFunc_v2", queue_host_function},
    {"cuStreamAddCallback", queue_host_function},
    {"cuStreamBeginCapture_v2", begin_capture},
    {"cuStreamBeginCaptureToGraph", begin_capture},
    {"cuStreamBeginRecaptureToGraph", begin_capture},
    {"cuStreamEndCapture", end_capture},
    {"cuGraphCreate", create_graph},
    {"cuGraphClone", derive_graph},
    {"cuGraphInstantiate_v2", derive_graph},
    {"cuGraphInstantiateWithFlags", derive_graph},
    {"cuGraphInstantiateWithParams", derive_graph},
    {"cuGraphDestroy", destroy_graph},
    {"cuGraphExecDestroy", destroy_graph},
    {"cuGraphExecUpdate", update_graph},
    {"cuGraphExecUpdate_v2", update_graph},
    {"cuGraphDestroyNode", decode_graph_edit},
    {"cuGraphNodeSetEnabled", decode_graph_edit},
};

}  // namespace gpuheap
