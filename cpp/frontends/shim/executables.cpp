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

  // True once no launch can run any more, which includes a context that is lost.
  bool finish() {
    if (event_ == nullptr) return true;
    bool is_running = false;
    ignoring_errors([&] {
      const CudaScope scope(event_context_);
      is_running = cuda().cuEventQuery(event_) == CUDA_ERROR_NOT_READY;
      if (!is_running) cuda().cuEventDestroy(std::exchange(event_, nullptr));
    });
    return !is_running;
  }

  // Returns whether the executable ends with the context. If so, its ties join `ties`.
  bool lose_context(CUcontext ending, bool is_destroyed, Ties& ties) {
    const bool ran_there = event_context_ == ending;
    if (ran_there) event_ = nullptr;
    const bool ends = is_destroyed ? ran_there : made_in_ == ending && event_ == nullptr;
    if (ends) ties.insert(ties.end(), ties_.begin(), ties_.end());
    return ends;
  }

 private:
  void follow_launch(CUstream stream) {
    const Unwatched own_calls;
    CUstreamCaptureStatus status{};
    CUgraph parent = nullptr;
    GPUHEAP_CUDA(cuStreamGetCaptureInfo_v2, stream, &status, nullptr, &parent, nullptr, nullptr);
    if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) return tie_all_to_graph(parent, ties_);
    if (event_ != nullptr && cuda().cuEventRecord(event_, stream) == CUDA_SUCCESS) return;
    // An event must be of its stream's context.
    if (event_ != nullptr) cuda().cuEventDestroy(std::exchange(event_, nullptr));
    GPUHEAP_CUDA(cuStreamGetCtx, stream, &event_context_);
    const CudaScope scope(event_context_);
    GPUHEAP_CUDA(cuEventCreate, &event_, CU_EVENT_DISABLE_TIMING);
    GPUHEAP_CUDA(cuEventRecord, event_, stream);
  }

  Ties ties_;
  CUcontext made_in_ = current_context();
  CUcontext event_context_ = nullptr;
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

Ties forget_executables_of(CUcontext ending) {
  const std::lock_guard guard(mutex);
  Ties ties;
  std::erase_if(executables, [&](const auto& entry) {
    return entry.second->lose_context(ending, /*is_destroyed=*/false, ties);
  });
  std::erase_if(finishing, [&](const auto& each) {
    return each->lose_context(ending, /*is_destroyed=*/true, ties);
  });
  return ties;
}

}  // namespace gpuheap::shim
