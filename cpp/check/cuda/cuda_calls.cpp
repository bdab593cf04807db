// The calls that order work, and those on graphs. See cuda_calls_work.cpp for the rest.

#include "check/cuda/cuda_calls.hpp"

#include <algorithm>

#include "check/cuda/cuda_inquiries.hpp"

namespace gpuheap {
namespace {

using Call = const CudaCall&;

// Events and waits in a capture are part of its graph, and order nothing now.
bool is_captured(Queue queue) {
  return queue.device->streams().capture_id(queue.stream) != kNoCapture;
}

void record_event(Call call) {
  const Queue queue = call.queue(call.argument(1));
  if (call.succeeded && !is_captured(queue)) call.observer.recorded(call.argument(0), queue);
}

void wait_for_event(Call call) {
  const Queue queue = call.queue(call.argument(0));
  if (call.succeeded && !is_captured(queue)) call.observer.waits_for(call.argument(1), queue);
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

template <std::size_t kEvent>
void see_event(Call call) {
  if (call.succeeded) call.observer.saw_done(call.argument(kEvent));
}

void free_memory(Call call) {
  if (!call.over) call.observer.driver_will_free(call.argument(0));
}

void queue_host_function(Call call) { call.observer.will_queue_host_function(); }

// A handle may name another kernel afterwards.
void unload_kernels(Call /*call*/) { forget_kernels(); }

// The count rises before a capture begins, so that no fence of the checker's lands in it.
void begin_capture(Call call) {
  if (!call.succeeded) call.observer.count_captures(call.over ? -1 : 1);
}

void end_capture(Call call) {
  thread_local CaptureId how = kNoCapture;
  const Queue queue = call.queue(call.argument(0));
  if (!call.over) {
    how = queue.device->streams().capture_id(queue.stream);
    return;
  }
  // It also fails in the wrong thread or stream, and the capture then goes on.
  if (how == kNoCapture || is_captured(queue)) return;
  const auto* graph = call.argument<const Address*>(1);
  if (call.succeeded && graph != nullptr && *graph != 0) call.observer.graph_made(*graph, how);
  call.observer.graph_made(how, 0);
  call.observer.count_captures(-1);
}

void derive_graph(Call call) {
  if (call.succeeded) call.observer.graph_made(*call.argument<const Address*>(0), call.argument(1));
}

void destroy_graph(Call call) {
  if (!call.over) call.observer.graph_made(call.argument(0), 0);
}

void edit_graph(Call call) {
  if (call.succeeded) call.observer.graph_made(0, 0);
}

const CallTable kOtherCalls{
    {"cuEventRecord", record_event},
    {"cuEventRecordWithFlags", record_event},
    {"cuStreamWaitEvent", wait_for_event},
    {"cuCtxRecordEvent",
     [](Call call) {
       if (call.succeeded) call.observer.recorded(call.argument(1), call.queue(kEveryStream));
     }},
    {"cuCtxWaitEvent",
     [](Call call) {
       if (call.succeeded) call.observer.waits_for(call.argument(1), call.queue(kEveryStream));
     }},
    {"cuEventQuery", see_event<0>},
    {"cuEventSynchronize", see_event<0>},
    {"cuEventElapsedTime", see_event<2>},
    {"cuEventElapsedTime_v2", see_event<2>},
    {"cuStreamQuery", wait_for_stream},
    {"cuStreamSynchronize", wait_for_stream},
    {"cuCtxSynchronize", wait_for_device},
    {"cuCtxSynchronize_v2", wait_for_device},
    {"cuMemFree_v2",
     [](Call call) {
       free_memory(call);
       // Programs lean on its wait. Libraries also call it with null, only to start CUDA.
       if (call.argument(0) != 0) wait_for_device(call);
     }},
    {"cuMemFreeAsync", free_memory},
    {"cuStreamDestroy_v2",
     [](Call call) {
       if (!call.over) call.observer.will_destroy(call.queue(call.argument(0)));
     }},
    {"cuLaunchHostFunc", queue_host_function},
    {"cuLaunchHostFunc_v2", queue_host_function},
    {"cuStreamAddCallback", queue_host_function},
    {"cuModuleUnload", unload_kernels},
    {"cuLibraryUnload", unload_kernels},
    {"cuCtxDestroy_v2", unload_kernels},
    {"cuStreamBeginCapture_v2", begin_capture},
    {"cuStreamBeginCaptureToGraph", begin_capture},
    {"cuStreamBeginRecaptureToGraph", begin_capture},
    {"cuStreamEndCapture", end_capture},
    {"cuGraphClone", derive_graph},
    {"cuGraphInstantiate_v2", derive_graph},
    {"cuGraphInstantiateWithFlags", derive_graph},
    {"cuGraphInstantiateWithParams", derive_graph},
    {"cuGraphDestroy", destroy_graph},
    {"cuGraphExecDestroy", destroy_graph},
    {"cuGraphExecUpdate", edit_graph},
    {"cuGraphExecUpdate_v2", edit_graph},
    {"cuGraphDestroyNode", edit_graph},
    {"cuGraphNodeSetEnabled", edit_graph},
};

}  // namespace

WatchedCall watched_call_named(std::string_view name) {
  const bool per_thread = name.ends_with("_ptsz") || name.ends_with("_ptds");
  if (per_thread) name.remove_suffix(std::string_view("_ptsz").size());
  if (name.starts_with("cuGraph") && name.find("NodeSetParams") != std::string_view::npos) {
    return {edit_graph};
  }
  for (const CallTable* table : {&kCallsThatQueueWork, &kOtherCalls}) {
    for (const auto& [known, tell] : *table) {
      if (known == name) return {tell, per_thread};
    }
  }
  return {};
}

}  // namespace gpuheap
