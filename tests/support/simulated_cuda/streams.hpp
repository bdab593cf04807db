#pragma once

// Streams that run on threads, their events, and their captures.

#include <algorithm>
#include <atomic>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <thread>

#include "device.hpp"

namespace simulated {

using Task = std::function<void()>;  // It runs without the lock.

struct Stream;
using Point = std::map<Stream*, std::uint64_t>;  // Passed when each has done so many tasks.

struct Node;
struct Graph {
  std::vector<Task> tasks;
  std::vector<std::shared_ptr<void>> user_objects;
  std::list<Node> nodes;  // Only those that hold a graph. They run after the tasks.
  Point last_launch;
};
struct Node {
  Node(CUgraphNodeType type, Graph* inside) : type(type), inside(inside) {}
  Node(const Node& other) : Node(other.type, new Graph(*other.inside)) { number = other.number; }

  CUgraphNodeType type;
  std::unique_ptr<Graph> inside;
  static inline std::atomic<std::uint64_t> made{0};
  std::uint64_t number = ++made;  // A copy keeps it.
};

struct Capture {
  cuuint64_t id;
  Stream* origin;
  CUstreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  Graph* graph = new Graph;  // Null once the capture has ended.
  bool invalidated = false;
};

struct Stream {
  std::uint64_t id;
  bool blocking;
  Context* context;
  std::uint64_t done = 0;
  std::deque<std::pair<Point, Task>> tasks;
  Capture* capture = nullptr;
  std::uint64_t end_of_last_replay = 0;
};

struct Event {
  Context* context;
  Point point;
  Capture* capture = nullptr;
  int generation = context->generation;
};

inline auto& streams = lasting<std::deque<Stream>>();  // The destroyed ones too.
inline auto& stream_handles = lasting<std::map<CUstream, Stream*>>();
inline bool a_queue_was_full = false;
inline bool a_call_has_waited = false;
inline bool stalled = false;
inline thread_local bool null_is_per_thread = false;
inline thread_local bool is_a_stream = false;
inline thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

inline Stream& new_stream(bool blocking, Context* context = current_context()) {
  return streams.emplace_back(Stream{streams.size() + 1, blocking, context});
}

inline Stream& legacy = new_stream(false, &primary);
inline auto& other_legacy_streams = lasting<std::map<Context*, Stream*>>();

inline Stream& legacy_stream_now() {
  if (current_context() == &primary) return legacy;
  Stream*& stream = other_legacy_streams[current_context()];
  if (stream == nullptr) stream = &new_stream(false);
  return *stream;
}

inline Stream& stream_of(CUstream handle) {
  require_no_fault();
  if (handle > CU_STREAM_PER_THREAD) {
    require(stream_handles.contains(handle), CUDA_ERROR_INVALID_HANDLE);
    return *stream_handles[handle];
  }
  require_context();
  if (handle == CU_STREAM_LEGACY || (handle == nullptr && !null_is_per_thread)) {
    return legacy_stream_now();
  }
  thread_local Stream& own = new_stream(true);
  return own;
}

template <class Predicate>
void invalidate_captures(Predicate of, CUresult error = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
  bool any = false;
  for (Stream& each : streams) {
    if (each.capture != nullptr && of(each)) any = each.capture->invalidated = true;
  }
  require(!any, error);
}

inline void forbid_in_capture_of(Stream& stream) {
  invalidate_captures([&](Stream& each) { return &each == &stream; });
}

// What CUDA calls a potentially unsafe call.
inline void forbid_in_strict_captures() {
  invalidate_captures([](Stream& each) {
    const CUstreamCaptureMode mode = each.capture->mode;
    if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
    if (each.capture->thread == std::this_thread::get_id()) {
      return mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    }
    return mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture_mode == mode;
  });
}

template <class Predicate>
Point end_of(Predicate wanted) {
  Point point;
  for (Stream& each : streams) {
    if (!each.tasks.empty() && wanted(each)) point[&each] = each.done + each.tasks.size();
  }
  return point;
}

// The legacy stream and the blocking ones wait for each other.
inline Point before_next_task(Stream& stream) {
  if (&stream == &legacy) {
    invalidate_captures([](Stream& each) { return each.blocking; },
                        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  return end_of([&](Stream& each) {
    return &each == &stream || (&stream == &legacy && each.blocking) ||
           (&each == &legacy && stream.blocking);
  });
}

inline Point end_of_all_work() {
  require_context();
  const auto covered = [](Stream& each) { return covers(current_context(), each.context); };
  invalidate_captures(covered);
  return end_of(covered);
}

inline bool passed(const Point& point) {
  return std::ranges::all_of(point, [](auto& end) { return end.first->done >= end.second; });
}

inline void wait_unless_faulted(const Point& point) {
  if (!is_a_stream && !passed(point) && !std::exchange(a_call_has_waited, true)) {
    progress.notify_all();
  }
  progress.wait(mutex, [&] { return fault != CUDA_SUCCESS || passed(point); });
}

inline void wait_for(const Point& point) {
  wait_unless_faulted(point);
  require_no_fault();
}

inline void run_tasks(Stream* stream) {
  is_a_stream = true;
  const std::lock_guard guard(mutex);
  try {
    for (; !stream->tasks.empty(); progress.notify_all()) {
      progress.wait(mutex, [] { return !stalled; });
      wait_for(stream->tasks.front().first);
      {
        Task task = std::move(stream->tasks.front().second);
        const auto lock_again = [](std::mutex* unlocked) { unlocked->lock(); };
        const std::unique_ptr<std::mutex, decltype(lock_again)> unlocked(&mutex);
        mutex.unlock();
        std::exchange(task, nullptr)();
      }
      stream->tasks.pop_front();
      ++stream->done;
    }
  } catch (CUresult error) {
    fault = error;
    progress.notify_all();
  }
}

inline void wait_for_room(Stream& stream) {
  constexpr std::size_t kQueueLength = 1024;
  for (; stream.tasks.size() == kQueueLength; progress.wait(mutex)) {
    if (!std::exchange(a_queue_was_full, true)) progress.notify_all();
  }
}

inline void enqueue(Stream& stream, Task task, Point after = {}) {
  if (stream.capture != nullptr) {
    require(!stream.capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    return stream.capture->graph->tasks.push_back(std::move(task));
  }
  wait_for_room(stream);
  Point point = before_next_task(stream);
  static const char* const queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  if (queues != nullptr && queues == std::string("1")) point = end_of([](Stream&) { return true; });
  point.merge(after);
  stream.tasks.emplace_back(std::move(point), std::move(task));
  if (stream.tasks.size() == 1) std::thread(run_tasks, &stream).detach();
}

inline Point point_to_wait_for(Stream& stream) {
  forbid_in_capture_of(stream);
  forbid_in_strict_captures();
  return before_next_task(stream);
}

// The lowest handle that is free, so that a destroyed stream's is used again at once.
inline void answer(const cuStreamCreate_params& p) {
  require_context();
  auto* handle = reinterpret_cast<char*>(0x10000);
  while (stream_handles.contains(reinterpret_cast<CUstream>(handle))) ++handle;
  *p.phStream = reinterpret_cast<CUstream>(handle);
  stream_handles[*p.phStream] = &new_stream((p.Flags & CU_STREAM_NON_BLOCKING) == 0);
}

inline void answer(const cuStreamCreateWithPriority_params& p) {
  answer(cuStreamCreate_params{p.phStream, p.flags});
}

inline void answer(const cuStreamDestroy_v2_params& p) {
  require_no_fault();
  require(stream_handles.erase(p.hStream) == 1, CUDA_ERROR_INVALID_HANDLE);
}

inline void answer(const cuStreamGetId_params& p) {
  forbid_in_capture_of(stream_of(p.hStream));
  *p.streamId = stream_of(p.hStream).id;
}

inline void answer(const cuStreamGetFlags_params& p) {
  forbid_in_capture_of(stream_of(p.hStream));
  *p.flags = stream_of(p.hStream).blocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING;
}

inline void answer(const cuStreamQuery_params& p) {
  require(passed(point_to_wait_for(stream_of(p.hStream))), CUDA_ERROR_NOT_READY);
}

inline void answer(const cuStreamSynchronize_params& p) {
  wait_for(point_to_wait_for(stream_of(p.hStream)));
}

struct cuCtxSynchronize_params {};  // CUPTI has no struct for a call without parameters.
inline void answer(const cuCtxSynchronize_params&) { wait_for(end_of_all_work()); }
inline void answer(const cuCtxSynchronize_v2_params&) { wait_for(end_of_all_work()); }

inline void answer(const cuLaunchHostFunc_params& p) {
  enqueue(stream_of(p.hStream), [p] { p.fn(p.userData); });
}

inline Event& event_of(CUevent handle) {
  require_no_fault();
  auto& event = *reinterpret_cast<Event*>(handle);
  require(event.generation == event.context->generation, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return event;
}

inline Point point_to_wait_for(Event& event) {
  if (event.capture != nullptr) event.capture->invalidated = true;
  require(event.capture == nullptr, CUDA_ERROR_CAPTURED_EVENT);
  forbid_in_strict_captures();
  return event.point;
}

inline void answer(const cuEventCreate_params& p) {
  require_context();
  *p.phEvent = reinterpret_cast<CUevent>(new Event{current_context()});
}

inline void answer(const cuEventDestroy_v2_params& p) { delete &event_of(p.hEvent); }

inline void answer(const cuStreamGetGreenCtx_params& p) {
  Context* context = stream_of(p.hStream).context;
  *p.phCtx = context->green ? reinterpret_cast<CUgreenCtx>(context) : nullptr;
}

inline void answer(const cuEventRecord_params& p) {
  Stream& stream = stream_of(p.hStream);
  require(event_of(p.hEvent).context == stream.context, CUDA_ERROR_INVALID_HANDLE);
  const bool joins_a_replay =  // It then takes no place in the queue, as on a GPU.
      !stream.tasks.empty() && stream.end_of_last_replay == stream.done + stream.tasks.size();
  if (stream.capture == nullptr && !joins_a_replay) enqueue(stream, [] {});
  event_of(p.hEvent) = {
      stream.context, {{&stream, stream.done + stream.tasks.size()}}, stream.capture};
}

// The worst that CUDA might do: it waits for room in every queue.
inline void answer(const cuCtxRecordEvent_params& p) {
  require(context_of(p.hCtx) == current_context(), CUDA_ERROR_NOT_SUPPORTED);
  for (std::size_t i = 0; i < streams.size(); ++i) wait_for_room(streams[i]);
  event_of(p.hEvent) = {current_context(), end_of_all_work()};
}

inline void answer(const cuEventElapsedTime_v2_params& p) {
  require(passed(point_to_wait_for(event_of(p.hStart))), CUDA_ERROR_NOT_READY);
  require(passed(point_to_wait_for(event_of(p.hEnd))), CUDA_ERROR_NOT_READY);
}

inline void answer(const cuEventQuery_params& p) {
  require(passed(point_to_wait_for(event_of(p.hEvent))), CUDA_ERROR_NOT_READY);
}

inline void answer(const cuEventSynchronize_params& p) {
  wait_for(point_to_wait_for(event_of(p.hEvent)));
}

inline void answer(const cuStreamWaitEvent_params& p) {
  Stream& stream = stream_of(p.hStream);
  const Event& event = event_of(p.hEvent);
  if (stream.capture != nullptr && stream.capture != event.capture) {
    stream.capture->invalidated = true;
    throw CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  }
  if (event.capture == nullptr) return enqueue(stream, [] {}, event.point);
  require(event.capture->graph != nullptr);
  stream.capture = event.capture;
}

}  // namespace simulated

// From now on no stream begins another task, as if each ran a kernel that never ends.
extern "C" void simulatedStall() {
  const std::lock_guard guard(simulated::mutex);
  simulated::stalled = true;
}

// A latch for tests: it opens once some call has had to wait for a stream's work.
extern "C" int simulatedWaitForWaiter() {
  const std::lock_guard guard(simulated::mutex);
  simulated::progress.wait(simulated::mutex, [] { return simulated::a_call_has_waited; });
  return 0;
}

// A latch for tests: it opens once some call has had to wait for room.
extern "C" void simulatedWaitForFullQueue() {
  const std::lock_guard guard(simulated::mutex);
  simulated::progress.wait(simulated::mutex, [] { return simulated::a_queue_was_full; });
}
