#pragma once

// Graphs that are made by capture. One runs its tasks in the order in which they were captured.

#include "memory.hpp"
#include "streams.hpp"

namespace simulated {

template <class Handle>
Graph& graph_of(Handle handle) {
  require_no_fault();
  return *reinterpret_cast<Graph*>(handle);
}

inline CUstreamCaptureStatus capture_status(Stream& stream) {
  const auto blocks_legacy = [](Stream& each) { return each.blocking && each.capture != nullptr; };
  require(&stream != &legacy || std::ranges::none_of(streams, blocks_legacy),
          CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (stream.capture == nullptr) return CU_STREAM_CAPTURE_STATUS_NONE;
  return stream.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

inline void answer(const cuThreadExchangeStreamCaptureMode_params& p) {
  std::swap(*p.mode, capture_mode);
}

inline void answer(const cuStreamIsCapturing_params& p) {
  *p.captureStatus = capture_status(stream_of(p.hStream));
}

inline void answer(const cuStreamGetCaptureInfo_v2_params& p) {
  Stream& stream = stream_of(p.hStream);
  *p.captureStatus_out = capture_status(stream);
  if (*p.captureStatus_out != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
  if (p.id_out != nullptr) *p.id_out = stream.capture->id;
  if (p.graph_out != nullptr) *p.graph_out = reinterpret_cast<CUgraph>(stream.capture->graph);
}

inline void answer(const cuStreamBeginCapture_v2_params& p) {
  static cuuint64_t captures = 0;
  Stream& stream = stream_of(p.hStream);
  require(&stream != &legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(stream.capture == nullptr, CUDA_ERROR_ILLEGAL_STATE);
  stream.capture = new Capture{captures++, &stream, p.mode};
}

inline void answer(const cuStreamEndCapture_params& p) {
  Stream& stream = stream_of(p.hStream);
  Capture* capture = stream.capture;
  require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
  require(capture->origin == &stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  for (Stream& each : streams) {
    if (each.capture == capture) each.capture = nullptr;
  }
  std::unique_ptr<Graph> graph(std::exchange(capture->graph, nullptr));
  *p.phGraph = nullptr;
  require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  *p.phGraph = reinterpret_cast<CUgraph>(graph.release());
}

// The handle is the object's own pointer. Its first reference waits here for a graph to take it.
inline auto& new_user_objects = lasting<std::map<void*, std::shared_ptr<void>>>();

inline void answer(const cuUserObjectCreate_params& p) {
  new_user_objects[p.ptr] = std::shared_ptr<void>(p.ptr, p.destroy);
  *p.object_out = static_cast<CUuserObject>(p.ptr);
}

inline void answer(const cuGraphRetainUserObject_params& p) {
  require(p.flags == CU_GRAPH_USER_OBJECT_MOVE, CUDA_ERROR_NOT_SUPPORTED);
  graph_of(p.graph).user_objects.push_back(new_user_objects.extract(p.object).mapped());
}

inline void answer(const cuGraphReleaseUserObject_params& p) {
  const auto is_it = [&](const auto& each) { return each.get() == p.object; };
  // CUDA would take the reference of whoever holds it, and crash later.
  if (std::erase_if(graph_of(p.graph).user_objects, is_it) != 1) std::abort();
}

inline void answer(const cuGraphClone_params& p) {
  *p.phGraphClone = reinterpret_cast<CUgraph>(new Graph(graph_of(p.originalGraph)));
}

inline void answer(const cuStreamBeginCaptureToGraph_params& p) {
  answer(cuStreamBeginCapture_v2_params{p.hStream, p.mode});
  delete std::exchange(stream_of(p.hStream).capture->graph, &graph_of(p.hGraph));
}

inline void answer(const cuGraphInstantiateWithFlags_params& p) {
  *p.phGraphExec = reinterpret_cast<CUgraphExec>(new Graph(graph_of(p.hGraph)));
}

inline void answer(const cuGraphExecUpdate_v2_params& p) {
  Graph& executable = graph_of(p.hGraphExec);
  executable.last_launch = std::exchange(executable, Graph(graph_of(p.hGraph))).last_launch;
  *p.resultInfo = {CU_GRAPH_EXEC_UPDATE_SUCCESS};
}

inline bool has_user_objects(const Graph& graph) {
  return !graph.user_objects.empty() || std::ranges::any_of(graph.nodes, [](const Node& node) {
    return has_user_objects(*node.inside);
  });
}

inline void run_graph(const Graph& graph) {
  for (const Task& task : graph.tasks) task();
  for (const Node& node : graph.nodes) run_graph(*node.inside);
}

inline void answer(const cuGraphLaunch_params& p) {
  const auto& [executable, stream] = p;  // Releases of CUPTI differ in the first one's name.
  require_room_to_launch();
  Stream& on = stream_of(stream);
  constexpr std::size_t kQueueLengthWithUserObjects = 28;  // As on an H100.
  if (has_user_objects(graph_of(executable))) {
    progress.wait(mutex, [&] {
      return fault != CUDA_SUCCESS || on.tasks.size() < kQueueLengthWithUserObjects;
    });
  }
  Point& last_launch = graph_of(executable).last_launch;
  enqueue(on, [graph = graph_of(executable)] { run_graph(graph); }, last_launch);
  if (on.capture != nullptr) return;
  on.end_of_last_replay = on.done + on.tasks.size();
  last_launch = {{&on, on.end_of_last_replay}};
}

inline void answer(const cuGraphUpload_params& p) {
  const auto& [executable, stream] = p;
  enqueue(stream_of(stream), [] {}, graph_of(executable).last_launch);
}

inline void answer(const cuGraphExecGetFlags_params& p) { *p.flags = 0; }

// Tasks have no nodes here, so this is an edit that changes nothing.
inline void answer(const cuGraphNodeSetEnabled_params&) {}

inline void answer(const cuGraphDestroy_params& p) { delete &graph_of(p.hGraph); }
inline void answer(const cuGraphExecDestroy_params& p) { delete &graph_of(p.hGraphExec); }

}  // namespace simulated
