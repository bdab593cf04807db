#include "driver/cuda/streams.hpp"

#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "base/units.hpp"
#include "driver/cuda/graph_ties.hpp"
#include "driver/cuda/leftover_ties.hpp"

namespace gpuheap {
namespace {

using Flag = std::shared_ptr<std::atomic<bool>>;

bool finished(CUresult result, const char* call) {
  if (result != CUDA_ERROR_NOT_READY) check_cuda(result, call);
  return result == CUDA_SUCCESS;
}

// The legacy stream counts as captured while any blocking stream is, since it would join it.
bool captured(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = cuda().cuStreamIsCapturing(stream, &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  check_cuda(result, "cuStreamIsCapturing");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

class BorrowedEvent : public Fence {
 public:
  BorrowedEvent(CUcontext context, CUevent event) : context_(context), event_(event) {}

  bool passed() override {
    const CudaScope scope(context_);
    return finished(cuda().cuEventQuery(event_), "cuEventQuery");
  }

  void wait() override {
    const CudaScope scope(context_);
    GPUHEAP_CUDA(cuEventSynchronize, event_);
  }

  [[nodiscard]] std::uintptr_t handle() const override { return address_of(event_); }
  [[nodiscard]] CUevent get() const { return event_; }

 private:
  CUcontext context_;
  CUevent event_;
};

// Its destructor makes no CUDA call, so it may run in a host function.
class PooledEvent final : public BorrowedEvent {
 public:
  PooledEvent(CUcontext context, EventPool& pool)
      : BorrowedEvent(context, pool.take(context)), pool_(pool) {}
  PooledEvent(const PooledEvent&) = delete;
  PooledEvent& operator=(const PooledEvent&) = delete;
  ~PooledEvent() override {
    if (exists()) ignoring_errors([&] { pool_.give_back(get()); });
  }

  bool passed() override { return !exists() || BorrowedEvent::passed(); }
  void wait() override {
    if (exists()) BorrowedEvent::wait();
  }
  [[nodiscard]] std::uintptr_t handle() const override { return exists() ? address_of(get()) : 0; }

 private:
  [[nodiscard]] bool exists() const { return generation_ == pool_.generation(); }

  EventPool& pool_;
  unsigned generation_ = pool_.generation();
};

// For a stream of another context, which takes none of the primary one's events. It owns nothing
// in that context, so the program may destroy the context at any time.
class Callback final : public Fence {
 public:
  explicit Callback(CUstream stream) {
    auto* queued = new Flag(ran_);
    Rollback discard([&] { delete queued; });
    const auto set = [](void* flag) { **std::unique_ptr<Flag>(static_cast<Flag*>(flag)) = true; };
    GPUHEAP_CUDA(cuLaunchHostFunc, stream, set, queued);
    discard.dismiss();
  }

  bool passed() override { return *ran_; }

 private:
  Flag ran_ = std::make_shared<std::atomic<bool>>(false);
};

// Before CUDA 12.5 only a synchronize covers the whole context. A thread does the waiting.
class Synchronization final : public Fence {
 public:
  explicit Synchronization(CUcontext context) {
    std::promise<void> started;
    const std::future<void> running = started.get_future();
    start_quiet_thread(
        "gpuheap-wait", [context, result = result_, started = std::move(started)]() mutable {
          const Unwatched own_calls;  // The checker would take this wait for the program's.
          cuda().cuCtxPushCurrent(context);
          CUstreamCaptureMode relaxed = CU_STREAM_CAPTURE_MODE_RELAXED;
          cuda().cuThreadExchangeStreamCaptureMode(&relaxed);
          started.set_value();
          *result = cuda().cuCtxSynchronize();
        });
    running.wait();  // Or the synchronize could land in a capture that the caller opens next.
  }

  bool passed() override { return finished(*result_, "cuCtxSynchronize"); }

 private:
  std::shared_ptr<std::atomic<CUresult>> result_ =
      std::make_shared<std::atomic<CUresult>>(CUDA_ERROR_NOT_READY);
};

// The captured stream may be destroyed at any time, so it cannot be asked whether its capture is
// over. A stream of our own joins the capture, adds nothing, and leaves it when the capture ends.
class GraphWatch final : public CaptureWatch {
 public:
  GraphWatch(CUcontext primary, CUstream captured_stream) : context_(primary) {
    CUstreamCaptureStatus status{};
    CUgraph graph = nullptr;
    GPUHEAP_CUDA(cuStreamGetCaptureInfo_v2, captured_stream, &status, nullptr, &graph, nullptr,
                 nullptr);
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      *alive_ = false;  // An invalidated capture makes no graph, and no stream can join it.
      return;
    }
    tie_to_graph(graph, Tie(nullptr, [alive = alive_](void*) { *alive = false; }));

    // The stream is of the current context or, failing that, of the primary one.
    try {
      join(captured_stream);
    } catch (const InvalidArgument&) {
      const CudaScope scope(primary);
      join(captured_stream);
    }
  }
  GraphWatch(const GraphWatch&) = delete;
  GraphWatch& operator=(const GraphWatch&) = delete;
  ~GraphWatch() override {
    ignoring_errors([&] { dismiss_witness_if_done(); });
  }

  bool capturing() override {
    dismiss_witness_if_done();
    return witness_ != nullptr;
  }

  bool graph_alive() override { return *alive_; }

 private:
  void join(CUstream captured_stream) {
    CUevent event = nullptr;
    GPUHEAP_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    const Rollback destroy_event([&] { cuda().cuEventDestroy(event); });
    GPUHEAP_CUDA(cuEventRecord, event, captured_stream);
    GPUHEAP_CUDA(cuStreamCreate, &witness_, CU_STREAM_NON_BLOCKING);
    GPUHEAP_CUDA(cuStreamWaitEvent, witness_, event, 0);
    GPUHEAP_CUDA(cuEventRecord, event, witness_);
    GPUHEAP_CUDA(cuStreamWaitEvent, captured_stream, event, 0);
  }

  void dismiss_witness_if_done() {
    if (witness_ == nullptr) return;
    const CudaScope scope(context_);
    if (!captured(witness_)) GPUHEAP_CUDA(cuStreamDestroy, std::exchange(witness_, nullptr));
  }

  CUcontext context_;
  CUstream witness_ = nullptr;
  Flag alive_ = std::make_shared<std::atomic<bool>>(true);
};

}  // namespace

CUevent EventPool::take(CUcontext primary) {
  CUevent event = nullptr;
  if (const std::lock_guard guard(lock_); !spare_.empty()) {
    event = spare_.back();
    spare_.pop_back();
  }
  if (event != nullptr) return event;
  const CudaScope scope(primary);
  GPUHEAP_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  return event;
}

void EventPool::give_back(CUevent event) {
  check_not_forked();  // The lock may have stayed with a thread of the parent.
  const std::lock_guard guard(lock_);
  spare_.push_back(event);
}

void EventPool::forget_all() {
  const std::lock_guard guard(lock_);
  spare_.clear();
  ++generation_;
}

StreamHandle CudaStreams::create_stream() {
  const CudaScope scope(contexts_.primary());
  CUstream stream = nullptr;
  GPUHEAP_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return reinterpret_cast<StreamHandle>(stream);
}

void CudaStreams::destroy_stream(StreamHandle stream) {
  const CudaScope scope(contexts_.primary());
  GPUHEAP_CUDA(cuStreamDestroy, native(stream));
}

// This and `capture_id` run for every block on a stream other than the default. A real handle
// knows its context, so only the special handles pay for a scope.
template <class Call>
auto CudaStreams::on_stream(StreamHandle stream, Call call) {
  if (stream > kPerThreadStream) [[likely]] {
    check_not_forked();
    return call();
  }
  const CudaScope scope(contexts_.of(stream));
  return call();
}

StreamId CudaStreams::stream_id(StreamHandle stream) {
  return on_stream(stream, [&] {
    unsigned long long id = 0;
    check_cuda(api_.cuStreamGetId(native(stream), &id), "cuStreamGetId");
    return id;
  });
}

CaptureId CudaStreams::capture_id(StreamHandle stream) {
  if (stream <= kLegacyStream) return kNoCapture;
  return on_stream(stream, [&]() -> CaptureId {
    CUstreamCaptureStatus status{};
    check_cuda(api_.cuStreamIsCapturing(native(stream), &status), "cuStreamIsCapturing");
    if (status == CU_STREAM_CAPTURE_STATUS_NONE) [[likely]] {
      return kNoCapture;
    }
    cuuint64_t id = 0;
    GPUHEAP_CUDA(cuStreamGetCaptureInfo_v2, native(stream), &status, &id, nullptr, nullptr,
                 nullptr);
    // CUDA may count from 0, and gives an invalidated capture no id.
    return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? id + 1 : ~kNoCapture;
  });
}

std::unique_ptr<CaptureWatch> CudaStreams::watch_capture(StreamHandle capturing_stream) {
  const CudaScope scope(contexts_.of(kDefaultStream));
  return std::make_unique<GraphWatch>(contexts_.primary(), native(capturing_stream));
}

std::unique_ptr<Fence> CudaStreams::fence_destroyed_graphs() { return fence_leftover_ties(); }

void CudaStreams::call(StreamHandle stream, std::function<void()> function) {
  using Function = std::function<void()>;
  const CudaScope scope(contexts_.of(stream));
  if (captured(native(stream))) throw Error("A host function cannot be queued during a capture.");
  auto* queued = new Function(std::move(function));
  Rollback discard([&] { delete queued; });
  const auto run_once = [](void* owned) {
    (*std::unique_ptr<Function>(static_cast<Function*>(owned)))();
  };
  GPUHEAP_CUDA(cuLaunchHostFunc, native(stream), run_once, queued);
  discard.dismiss();
}

void CudaStreams::synchronize(StreamHandle stream) {
  const CudaScope scope(contexts_.of(stream));
  GPUHEAP_CUDA(cuStreamSynchronize, native(stream));
}

bool CudaStreams::idle(StreamHandle stream) {
  const CudaScope scope(contexts_.of(stream));
  return !captured(native(stream)) &&
         finished(cuda().cuStreamQuery(native(stream)), "cuStreamQuery");
}

std::unique_ptr<Fence> CudaStreams::record(StreamHandle stream) {
  auto event = std::make_unique<PooledEvent>(contexts_.primary(), events_);
  const CUresult result = api_.cuEventRecord(event->get(), native(stream));
  const bool of_another_context =
      result == CUDA_ERROR_INVALID_HANDLE || result == CUDA_ERROR_INVALID_CONTEXT;
  if (of_another_context && !captured(native(stream))) {
    return std::make_unique<Callback>(native(stream));
  }
  check_cuda(result, "cuEventRecord");
  return event;
}

std::unique_ptr<Fence> CudaStreams::fence(StreamHandle stream) {
  const CudaScope scope(contexts_.of(stream));
  if (captured(native(stream))) return nullptr;
  std::unique_ptr<Fence> fence = record(stream);
  // Another thread may have begun a capture in between. Querying the event would invalidate it.
  if (captured(native(stream))) return nullptr;
  return fence;
}

std::shared_ptr<Fence> CudaStreams::mark(StreamHandle stream) {
  const CudaScope scope(contexts_.of(stream));
  return record(stream);
}

std::shared_ptr<Fence> CudaStreams::borrow_event(std::uintptr_t handle) {
  return std::make_shared<BorrowedEvent>(contexts_.primary(),
                                         static_cast<CUevent>(pointer_to(handle)));
}

void CudaStreams::wait_for(StreamHandle stream, const std::shared_ptr<Fence>& fence) {
  if (fence->handle() == 0) return fence->wait();
  const CudaScope scope(contexts_.of(stream));
  GPUHEAP_CUDA(cuStreamWaitEvent, native(stream), static_cast<CUevent>(pointer_to(fence->handle())),
               0);
}

std::unique_ptr<Fence> CudaStreams::fence_device() {
  const CudaScope scope(contexts_.primary());
  if (captured(native(kLegacyStream))) return nullptr;
  std::unique_ptr<Fence> fence;
  if (cuda().cuCtxRecordEvent == nullptr) {
    fence = std::make_unique<Synchronization>(contexts_.primary());
  } else {
    auto event = std::make_unique<PooledEvent>(contexts_.primary(), events_);
    const CUresult result = api_.cuCtxRecordEvent(contexts_.primary(), event->get());
    // A capture that nobody announced is invalid now, which its own library will report.
    if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) return nullptr;
    check_cuda(result, "cuCtxRecordEvent");
    fence = std::move(event);
  }
  // Even an idle device takes a moment to pass the fence. The caller's alternative is to map new
  // pages, which takes longer than this and keeps the memory.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!fence->passed() && std::chrono::steady_clock::now() < deadline) {
  }
  return fence;
}

std::unique_ptr<Fence> CudaStreams::fence_separate_context() {
  CUcontext separate = contexts_.of(kDefaultStream);
  const CudaScope scope(separate);
  if (captured(native(kLegacyStream))) return nullptr;
  CUstream stream = nullptr;
  GPUHEAP_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  const Rollback destroy_stream([&] { api_.cuStreamDestroy(stream); });
  if (api_.cuCtxRecordEvent == nullptr) {
    GPUHEAP_CUDA(cuCtxSynchronize);  // A thread of ours could not know when the context is gone.
  } else {
    CUevent event = nullptr;
    GPUHEAP_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    const Rollback destroy_event([&] { api_.cuEventDestroy(event); });
    GPUHEAP_CUDA(cuCtxRecordEvent, separate, event);
    GPUHEAP_CUDA(cuStreamWaitEvent, stream, event, 0);
  }
  return std::make_unique<Callback>(stream);
}

}  // namespace gpuheap
