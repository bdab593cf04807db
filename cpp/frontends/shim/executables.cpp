#include "frontends/shim/executables.hpp"

#include <map>

#include "driver/cuda/leftover_ties.hpp"
#include "frontends/shim/gpu.hpp"
#include "frontends/shim/nested_graphs.hpp"

namespace gpuheap::shim {
namespace {

std::mutex mutex;

// Native code may have kept the driver's function from before the hooks came, and so launch
// unheard. An upload finds such launches. But it would map the memory of a graph's own nodes, and
// change what the device launches, and CUDA waits for it to destroy a conditional node.
bool needs_and_bears_upload(CUgraphExec executable, const Graphs& made_from) {
  if (is_behind_shim() || made_from.empty()) return false;
  const Unwatched own_calls;
  cuuint64_t flags = 0;
  return cuda().cuGraphExecGetFlags(executable, &flags) == CUDA_SUCCESS &&
         (flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) == 0 &&
         !has_node(made_from, {CU_GRAPH_NODE_TYPE_MEM_ALLOC, CU_GRAPH_NODE_TYPE_MEM_FREE,
                               CU_GRAPH_NODE_TYPE_CONDITIONAL});
}

// While it is on the list, all calls but `launch`, which may wait, are made under the lock.
class Executable {
 public:
  Executable(CUgraphExec handle, const Graphs& made_from)
      : handle_(handle), may_upload_(needs_and_bears_upload(handle, made_from)) {}

  // A null node stands for the whole graph.
  void set_ties(CUgraphNode node, const Ties& ties) {
    const bool may_run_unheard = !is_behind_shim() && !was_launched_;
    if (!may_run_unheard) keep_until_over(node != nullptr ? take(node) : take_all(), last_launch_);
    if (!ties.empty()) ties_[node].insert(ties.begin(), ties.end());
  }

  CUresult launch(StreamHandle stream, const std::function<CUresult()>& queue_it) {
    const std::lock_guard guard(launching_);
    const CUresult result = queue_it();
    if (result != CUDA_SUCCESS) return result;
    was_launched_ = true;
    try {
      if (!ties_.empty()) follow_launch(native(stream));
    } catch (const Error&) {
      keep_for_good(take_all());
    }
    return result;
  }

  CUresult destroy(const std::function<CUresult()>& destroy_it) {
    std::shared_ptr<LastLaunch> last = last_launch_;
    // Behind a launch that is known to be queued, an upload could hold up the program's streams,
    // since all streams share a few queues of the hardware.
    if (may_upload_ && !ties_.empty() && (last == nullptr || last->is_over())) {
      ignoring_errors([&] { last = upload_behind_all_launches(); });
    }
    const CUresult result = destroy_it();
    if (result == CUDA_SUCCESS) keep_until_over(take_all(), last);
    return result;
  }

  // Returns whether the executable ends with the context. If so, its ties join `ties`. It can
  // outlive the context that was current when it was made, if its nodes are of another.
  bool end_with(CUcontext ending, bool is_primary, Ties& ties) {
    const bool ran_there = last_launch_ != nullptr && last_launch_->end_with(ending);
    if (ran_there) last_launch_ = nullptr;
    if (made_in_ != ending) return false;
    may_upload_ = false;
    const bool ends = ran_there || (is_primary && last_launch_ == nullptr);
    if (ends) ties.merge(take_all());
    return ends;
  }

 private:
  Ties take(CUgraphNode node) {
    auto taken = ties_.extract(node);
    return taken ? std::move(taken.mapped()) : Ties();
  }
  Ties take_all() {
    Ties all;
    for (auto& [node, ties] : std::exchange(ties_, {})) all.merge(ties);
    return all;
  }

  void follow_launch(CUstream stream) {
    const Unwatched own_calls;
    CUstreamCaptureStatus status{};
    CUgraph parent = nullptr;
    GPUHEAP_CUDA(cuStreamGetCaptureInfo_v2, stream, &status, nullptr, &parent, nullptr, nullptr);
    if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      for (const auto& [node, ties] : ties_) tie_all_to_graph(parent, ties);
      return;
    }
    // Leftover ties that share the event must not have to wait for later launches.
    std::unique_lock lock(mutex);
    auto last = last_launch_.use_count() == 1 ? last_launch_ : nullptr;
    lock.unlock();
    if (last != nullptr && last->move_behind(stream)) return;
    last = std::make_shared<LastLaunch>(stream);
    lock.lock();
    last_launch_.swap(last);
  }

  [[nodiscard]] std::shared_ptr<LastLaunch> upload_behind_all_launches() const {
    const CudaScope scope(made_in_);
    CUstream stream = nullptr;
    GPUHEAP_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    const Rollback destroy_stream([&] { cuda().cuStreamDestroy(stream); });
    GPUHEAP_CUDA(cuGraphUpload, handle_, stream);
    return std::make_shared<LastLaunch>(stream);
  }

  CUgraphExec handle_;
  bool may_upload_;
  bool was_launched_ = false;
  CUcontext made_in_ = current_context();
  std::map<CUgraphNode, Ties> ties_;
  std::shared_ptr<LastLaunch> last_launch_;
  std::mutex launching_;
};

auto& executables = *new std::map<CUgraphExec, std::shared_ptr<Executable>>;

// One from before the hooks is not known yet. The caller has the lock.
Executable& followed(CUgraphExec executable, const Graphs& made_from) {
  std::shared_ptr<Executable>& entry = executables[executable];
  if (entry == nullptr) entry = std::make_shared<Executable>(executable, made_from);
  return *entry;
}

}  // namespace

void follow_executable(CUgraphExec executable, const Graphs& made_from, const Ties& ties) noexcept {
  const auto made = std::make_shared<Executable>(executable, made_from);
  made->set_ties(nullptr, ties);
  const std::lock_guard guard(mutex);
  executables[executable] = made;
}

void set_ties_of(CUgraphExec executable, const Graphs& updated_with, const Ties& ties) noexcept {
  const std::lock_guard guard(mutex);
  followed(executable, updated_with).set_ties(nullptr, ties);
}

void set_ties_of_node(CUgraphExec executable, CUgraphNode node, const Ties& ties) noexcept {
  const std::lock_guard guard(mutex);
  followed(executable, {}).set_ties(node, ties);
}

// It leaves the list first, since another thread may get the handle as soon as the driver has it.
CUresult destroy_with_ties(CUgraphExec executable, const std::function<CUresult()>& destroy) {
  std::unique_lock lock(mutex);
  auto taken = executables.extract(executable);
  lock.unlock();
  if (!taken) return destroy();
  const CUresult result = taken.mapped()->destroy(destroy);
  lock.lock();
  if (result != CUDA_SUCCESS) executables.insert(std::move(taken));
  return result;
}

CUresult launch_with_ties(CUgraphExec executable, StreamHandle stream,
                          const std::function<CUresult()>& launch) {
  std::unique_lock lock(mutex);
  const auto found = executables.find(executable);
  const std::shared_ptr<Executable> tied = found != executables.end() ? found->second : nullptr;
  lock.unlock();
  return tied != nullptr ? tied->launch(stream, launch) : launch();
}

Ties forget_executables_of(CUcontext ending, bool is_primary) {
  Ties ties = take_leftover_ties_of(ending);
  const std::lock_guard guard(mutex);
  std::erase_if(executables, [&](const auto& entry) {
    return entry.second->end_with(ending, is_primary, ties);
  });
  return ties;
}

}  // namespace gpuheap::shim
