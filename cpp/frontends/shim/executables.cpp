#include "frontends/shim/executables.hpp"

#include <map>

#include "base/threads.hpp"
#include "frontends/shim/gpu.hpp"
#include "frontends/shim/last_launch.hpp"
#include "frontends/shim/nested_graphs.hpp"

namespace gpuheap::shim {
namespace {

std::mutex mutex;

// Ties that only queued launches still need.
struct Leftover {
  Ties ties;
  std::shared_ptr<LastLaunch> last_launch;
};

// All calls but `launch`, which may wait, are made under the lock.
class Executable {
 public:
  Executable(CUgraphExec handle, bool may_upload) : handle_(handle), may_upload_(may_upload) {}

  // A null node stands for the graph that it was made from or last updated with.
  void tie(CUgraphNode node, const Ties& ties) {
    if (!ties.empty()) ties_[node] = ties;
  }
  Leftover untie(CUgraphNode node) {
    auto taken = ties_.extract(node);
    return leave(taken ? std::move(taken.mapped()) : Ties());
  }
  Leftover untie_all() { return leave(take_ties()); }

  CUresult launch(StreamHandle stream, const std::function<CUresult()>& queue_it) {
    const std::lock_guard guard(launching_);
    const CUresult result = queue_it();
    if (result != CUDA_SUCCESS || ties_.empty()) return result;
    try {
      follow_launch(native(stream));
    } catch (const Error&) {
      keep_for_good(take_ties());
    }
    return result;
  }

  // Returns whether the executable ends with the context. If so, its ties join `ties`.
  bool end_with(CUcontext ending, Ties& ties) {
    if (last_launch_ != nullptr && last_launch_->end_with(ending)) last_launch_ = nullptr;
    if (made_in_ != ending) return false;
    may_upload_ = false;
    if (last_launch_ == nullptr) ties.merge(take_ties());
    return last_launch_ == nullptr;
  }

 private:
  Ties take_ties() {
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
      for (const auto& [node, ties] : ties_) tie_all_to_each({parent}, ties);
      return;
    }
    // A leftover that shares the event must not have to wait for later launches.
    std::unique_lock lock(mutex);
    auto last = last_launch_.use_count() == 1 ? last_launch_ : nullptr;
    lock.unlock();
    if (last != nullptr && last->move_behind(stream)) return;
    last = std::make_shared<LastLaunch>(stream);
    lock.lock();
    last_launch_.swap(last);
  }

  Leftover leave(Ties ties) {
    if (ties.empty()) return {};
    if (last_launch_ != nullptr && last_launch_->is_over()) last_launch_ = nullptr;
    // Behind a launch that is known to be queued, the upload could hold up the program's streams,
    // since all streams share a few queues of the hardware.
    if (last_launch_ == nullptr && may_upload_) ignoring_errors([&] { follow_unheard_launches(); });
    return {std::move(ties), last_launch_};
  }

  // CUDA orders an upload behind all earlier launches, whoever made them.
  void follow_unheard_launches() {
    const CudaScope scope(made_in_);
    CUstream stream = nullptr;
    GPUHEAP_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    const Rollback destroy_stream([&] { cuda().cuStreamDestroy(stream); });
    GPUHEAP_CUDA(cuGraphUpload, handle_, stream);
    last_launch_ = std::make_shared<LastLaunch>(stream);
  }

  CUgraphExec handle_;
  bool may_upload_;
  CUcontext made_in_ = current_context();
  std::map<CUgraphNode, Ties> ties_;
  std::shared_ptr<LastLaunch> last_launch_;
  std::mutex launching_;
};

auto& executables = *new std::map<CUgraphExec, std::shared_ptr<Executable>>;
auto& leftovers = *new std::vector<Leftover>;
bool is_polled = false;

std::shared_ptr<Executable> find(CUgraphExec executable) {
  const std::lock_guard guard(mutex);
  const auto found = executables.find(executable);
  return found != executables.end() ? found->second : nullptr;
}

void poll_until_no_leftovers() {
  for (Backoff backoff;; backoff.pause()) {
    const std::lock_guard guard(mutex);
    std::erase_if(leftovers, [](const Leftover& each) { return each.last_launch->is_over(); });
    is_polled = !leftovers.empty();
    if (!is_polled) return;
  }
}

// The caller has the lock.
void keep_until_over(Leftover leftover) {
  if (leftover.last_launch == nullptr) return;
  if (!leftovers.empty() && leftovers.back().last_launch == leftover.last_launch) {
    return leftovers.back().ties.merge(leftover.ties);
  }
  leftovers.push_back(std::move(leftover));
  if (is_polled) return;
  ignoring_errors([] {
    start_quiet_thread("gpuheap-graphs", poll_until_no_leftovers);
    is_polled = true;
  });
}

// Native code may have kept the driver's function from before the hooks came, and so launch
// unheard. An upload finds such launches, but it would map the memory of a graph's own nodes, and
// change what the device launches.
bool needs_and_bears_upload(CUgraphExec executable, const Graphs& made_from) {
  if (is_behind_shim()) return false;
  const Unwatched own_calls;
  cuuint64_t flags = 0;
  return cuda().cuGraphExecGetFlags(executable, &flags) == CUDA_SUCCESS &&
         (flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) == 0 && !has_memory_nodes(made_from);
}

}  // namespace

void follow_executable(CUgraphExec executable, const Graphs& made_from, const Ties& ties) noexcept {
  const auto followed =
      std::make_shared<Executable>(executable, needs_and_bears_upload(executable, made_from));
  followed->tie(nullptr, ties);
  const std::lock_guard guard(mutex);
  executables[executable] = followed;
}

void set_ties_of(CUgraphExec executable, const Ties& ties) noexcept {
  const auto followed = find(executable);
  if (followed == nullptr) return keep_for_good(ties);
  const std::lock_guard guard(mutex);
  keep_until_over(followed->untie_all());
  followed->tie(nullptr, ties);
}

void set_ties_of_node(CUgraphExec executable, CUgraphNode node, const Ties& ties) noexcept {
  const auto followed = find(executable);
  if (followed == nullptr) return keep_for_good(ties);
  const std::lock_guard guard(mutex);
  keep_until_over(followed->untie(node));
  followed->tie(node, ties);
}

void forget_executable(CUgraphExec executable) noexcept {
  const std::lock_guard guard(mutex);
  if (const auto taken = executables.extract(executable)) {
    keep_until_over(taken.mapped()->untie_all());
  }
}

bool is_followed(CUgraphExec executable) { return find(executable) != nullptr; }

CUresult launch_with_ties(CUgraphExec executable, StreamHandle stream,
                          const std::function<CUresult()>& launch) {
  const auto followed = find(executable);
  return followed != nullptr ? followed->launch(stream, launch) : launch();
}

Ties forget_executables_of(CUcontext ending) {
  const std::lock_guard guard(mutex);
  Ties ties;
  std::erase_if(executables,
                [&](const auto& entry) { return entry.second->end_with(ending, ties); });
  std::erase_if(leftovers, [&](const Leftover& each) {
    const bool ends = each.last_launch->end_with(ending);
    if (ends) ties.insert(each.ties.begin(), each.ties.end());
    return ends;
  });
  return ties;
}

}  // namespace gpuheap::shim
