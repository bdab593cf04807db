// Decodes the calls that capture, copy, change and destroy graphs.

#include "check/cuda/call.hpp"

namespace gpuheap {
namespace {

using Call = const CudaCall&;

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

void destroy_graph(Call call) {
  if (!call.over) call.observer.graph_made(call.argument(0), 0);
}

}  // namespace

void decode_graph_edit(Call call) {
  if (call.succeeded) call.observer.graph_made(0, 0);
}

const CallTable kGraphCalls{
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
    {"cuGraphExecUpdate", decode_graph_edit},
    {"cuGraphExecUpdate_v2", decode_graph_edit},
    {"cuGraphDestroyNode", decode_graph_edit},
    {"cuGraphNodeSetEnabled", decode_graph_edit},
};

}  // namespace gpuheap
