#include "frontends/shim/executables.hpp"

#include <map>

#include "base/threads.hpp"
#include "frontends/shim/gpu.hpp"

namespace gpuheap::shim {
namespace {

// The launches of one executable follow each other, so an event behind the latest covers them all.
// Such an event takes no place in the stream's queue.
class Executable {
 public:
  explicit Executable(Ties ties) : ties_(std::move(ties)) {}

  CUresult launch(StreamHandle stream, const std::function<CUresult()>& queue_it) {
    const std::lock_guard guard(launching_);
    const CUresult result = queue_it();
    if (result != CUDA_SUCCESS) return result;
    try {
      follow_launch(native(stream));
    } catch (const Error&) {
      keep_for_good(ties_);
    }
    return result;
  }

  // True once no launch can run any more, which includes a context that is lost. Call it until
  // then.
  bool finish() {
    if (event_ == nullptr) return true;
    bool is_running = false;
    ignoring_errors([&] {
      const CudaScope scope(context_);
      is_running = cuda().cuEventQuery(event_) == CUDA_ERROR_NOT_READY;
      if (!is_running) cuda().cuEventDestroy(event_);
    });
    return !is_running;
  }

  [[nodiscard]] CUcontext context() const { return context_; }

 private:
  void follow_launch(CUstream stream) {
    const Unwatched own_calls;
    CUstreamCaptureStatus status{};
    CUgraph parent = nullptr;
    GPUHEAP_CUDA(cuStreamGetCaptureInfo_v2, stream, &status, nullptr, &parent, nullptr, nullptr);
    if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) return tie_all_to_graph(parent, ties_);
    if (event_ == nullptr && context_ != nullptr) {
      const CudaScope scope(context_);
      GPUHEAP_CUDA(cuEventCreate, &event_, CU_EVENT_DISABLE_TIMING);
    }
    if (event_ != nullptr && cuda().cuEventRecord(event_, stream) == CUDA_SUCCESS) return;
    // The stream is of another context than the one in which the executable was made.
    const auto let_go = [](void* ties) { delete static_cast<Ties*>(ties); };
    GPUHEAP_CUDA(cuLaunchHostFunc, stream, let_go, new Ties(ties_));
  }

  Ties ties_;
  CUcontext context_ = current_context();
  CUevent event_ = nullptr;
  std::mutex launching_;
};

std::mutex mutex;
auto& executables = *new std::map<CUgraphExec, std::shared_ptr<Executable>>;
auto& finishing = *new std::vector<std::shared_ptr<Executable>>;
bool is_polled = false;

void poll_until_all_have_finished() {
  for (Backoff backoff;; backoff.pause()) {
    const std::lock_guard guard(mutex);
    std::erase_if(finishing, [](const auto& each) { return each->finish(); });
    is_polled = !finishing.empty();
    if (!is_polled) return;
  }
}

}  // namespace

void set_ties_of(CUgraphExec executable, const Ties& ties) noexcept {
  const auto next = ties.empty() ? nullptr : std::make_shared<Executable>(ties);
  const std::lock_guard guard(mutex);
  const auto before = executables.extract(executable);
  if (next != nullptr) executables.emplace(executable, next);
  if (!before || before.mapped()->finish()) return;
  finishing.push_back(before.mapped());
  if (is_polled) return;
  ignoring_errors([] {
    start_quiet_thread("gpuheap-graphs", poll_until_all_have_finished);
    is_polled = true;
  });
}

CUresult launch_with_ties(CUgraphExec executable, StreamHandle stream,
                          const std::function<CUresult()>& launch) {
  std::unique_lock lock(mutex);
  const auto found = executables.find(executable);
  const std::shared_ptr<Executable> tied = found != executables.end() ? found->second : nullptr;
  lock.unlock();
  return tied != nullptr ? tied->launch(stream, launch) : launch();
}

void forget_executables_of(CUcontext ended) {
  const std::lock_guard guard(mutex);
  std::erase_if(executables, [&](const auto& entry) { return entry.second->context() == ended; });
  std::erase_if(finishing, [&](const auto& each) { return each->context() == ended; });
}

}  // namespace gpuheap::shim
