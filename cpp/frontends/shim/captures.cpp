// Tells the heaps of every capture in the process, whoever begins it. See `KnownCaptures`.

#include "frontends/shim/captures.hpp"

#include <map>

#include "base/gate.hpp"
#include "driver/cuda/graph_ties.hpp"
#include "driver/gpus.hpp"
#include "driver/known_captures.hpp"
#include "frontends/shim/gpu.hpp"
#include "frontends/shim/hooks.hpp"
#include "runtime/streams.hpp"

namespace gpuheap::shim {
namespace {

// A capture can spread to the streams of other devices, so all of them hear of it.
using Declarations = std::vector<std::shared_ptr<DeclaredCapture>>;

struct OpenCapture {
  Declarations declarations;
  CUcontext context;
  bool graph_is_followed;
};

// Each thread has a stream of its own under one handle.
using Origin = std::pair<StreamHandle, std::uint64_t>;
Origin origin_of(StreamHandle stream) {
  return {stream, stream == kPerThreadStream ? this_threads_number() : 0};
}

std::mutex mutex;
auto& open_captures = *new std::map<Origin, OpenCapture>;

void drop_graph(const Declarations& declarations) {
  for (const auto& declared : declarations) declared->drop_graph();
}

// Has the driver say when the last copy of the captured graph is gone. The program may have `given`
// a graph to capture into. Any other is new.
void follow_graph(StreamHandle stream, Word given, const Declarations& declarations) {
  const Unwatched own_calls;
  CUstreamCaptureStatus status{};
  CUgraph graph = nullptr;
  GPUHEAP_CUDA(cuStreamGetCaptureInfo_v2, native(stream), &status, nullptr, &graph, nullptr,
               nullptr);
  if (address_of(graph) != given) forget_ties_of(graph);
  tie_to_graph(graph, Tie(nullptr, [declarations](void*) { drop_graph(declarations); }));
}

void finish(const OpenCapture& capture) {
  for (const auto& declared : capture.declarations) declared->end();
  if (!capture.graph_is_followed) drop_graph(capture.declarations);
}

// No hook has seen the contexts that gpuheap made itself, nor any in a process without the shim.
void know_gpus_in_use() {
  for (const int device : gpus_in_use()) Gpu::of(device);
}

bool is_capturing(StreamHandle stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuda().cuStreamIsCapturing(native(stream), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// The capture is taken off the list first, since another may begin under the same handle at once.
auto take_capture(StreamHandle stream) {
  const std::lock_guard guard(mutex);
  return open_captures.extract(origin_of(stream));
}

}  // namespace

bool takes_work_now(StreamHandle stream) {
  const Unwatched own_calls;
  CUstreamCaptureStatus status{};
  return cuda().cuStreamIsCapturing(native(stream), &status) == CUDA_SUCCESS &&
         status == CU_STREAM_CAPTURE_STATUS_NONE;
}

CUresult begin_capture(const Original& original, CUstream stream, Word a, Word b, Word c, Word d,
                       Word e) {
  const gate::Pass pass(gate::no_addresses);
  const StreamHandle handle = original.resolve(stream);
  // Only the libraries of Python keep freed memory for graphs. Elsewhere a graph is left as it is.
  OpenCapture capture{.context = current_context(), .graph_is_followed = has_interpreter()};
  Gpu::of(capture.context);
  know_gpus_in_use();
  for (Gpu* gpu : Gpu::all()) {
    capture.declarations.push_back(declare_capture(gpu->driver, KnownCaptures::Source::Shim));
  }
  const CUresult result = original(stream, a, b, c, d, e);
  if (result != CUDA_SUCCESS) {
    drop_graph(capture.declarations);
    return result;
  }
  // If this fails, the graph counts as alive for good.
  if (capture.graph_is_followed)
    ignoring_errors([&] { follow_graph(handle, a, capture.declarations); });
  if (const auto abandoned = take_capture(handle)) finish(abandoned.mapped());
  const std::lock_guard guard(mutex);
  open_captures.emplace(origin_of(handle), std::move(capture));
  return result;
}

CUresult end_capture(const Original& original, CUstream stream, CUgraph* graph) {
  const StreamHandle handle = original.resolve(stream);
  auto capture = take_capture(handle);
  const CUresult result = original(stream, graph);
  if (!capture) return result;
  if (result == CUDA_SUCCESS || !is_capturing(handle)) {
    finish(capture.mapped());
  } else {
    const std::lock_guard guard(mutex);
    open_captures.insert(std::move(capture));
  }
  return result;
}

CUresult destroy_stream(const Original& original, CUstream stream) {
  const auto capture = take_capture(reinterpret_cast<StreamHandle>(stream));
  const CUresult result = original(stream);
  if (capture) finish(capture.mapped());
  return result;
}

// The node may name any block that is live now.
CUresult set_node(const Original& original, Word a, Word b, Word c, Word d, Word e, Word f) {
  const gate::Pass pass(gate::no_addresses);
  know_gpus_in_use();
  for (Gpu* gpu : Gpu::all()) gpu->driver.captures().name_live_blocks();
  return original(a, b, c, d, e, f);
}

void forget_captures_of(CUcontext ended) {
  const std::lock_guard guard(mutex);
  std::erase_if(open_captures, [&](const auto& entry) {
    if (entry.second.context == ended) drop_graph(entry.second.declarations);
    return entry.second.context == ended;
  });
}

}  // namespace gpuheap::shim
