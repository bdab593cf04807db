#include "driver/cuda/leftover_ties.hpp"

#include <map>
#include <mutex>

#include "base/spin_lock.hpp"
#include "base/threads.hpp"
#include "driver/context_changes.hpp"

namespace gpuheap {
namespace {

struct Leftover {
  Ties ties;
  std::shared_ptr<LastLaunch> launch;
};

std::mutex mutex;
auto& leftovers = *new std::map<std::uint64_t, Leftover>;  // They are numbered as they come.
std::atomic<std::uint64_t> latest{0};
std::atomic<bool> is_polled{false};  // Until the poller has seen that none is left.

// The caller has the lock.
void end_those_that_are_over() {
  if (ContextEnd::any_is_under_way()) return;  // It may take their events along.
  std::erase_if(leftovers, [](const auto& each) { return each.second.launch->is_over(); });
}

void poll_until_none_is_left() {
  for (Backoff backoff;; backoff.pause()) {
    const std::lock_guard guard(mutex);
    end_those_that_are_over();
    is_polled = !leftovers.empty();
    if (!is_polled) return;
  }
}

class LeftoverFence final : public Fence {
 public:
  bool passed() override {
    check_not_forked();  // The lock may have stayed with a thread of the parent.
    const std::lock_guard guard(mutex);
    end_those_that_are_over();
    return leftovers.empty() || leftovers.begin()->first > last_;
  }

 private:
  std::uint64_t last_ = latest;
};

}  // namespace

void keep_until_over(Ties ties, std::shared_ptr<LastLaunch> launch) noexcept {
  if (ties.empty() || launch == nullptr) return;
  const std::lock_guard guard(mutex);
  if (launch->is_over()) return;
  if (!leftovers.empty() && leftovers.rbegin()->second.launch == launch) {
    return leftovers.rbegin()->second.ties.merge(ties);
  }
  leftovers.emplace(++latest, Leftover{std::move(ties), std::move(launch)});
  if (is_polled) return;
  ignoring_errors([] {
    start_quiet_thread("gpuheap-graphs", poll_until_none_is_left);
    is_polled = true;
  });
}

std::unique_ptr<Fence> fence_leftover_ties() {
  return is_polled ? std::make_unique<LeftoverFence>() : nullptr;
}

Ties take_leftover_ties_of(CUcontext ending) {
  const std::lock_guard guard(mutex);
  Ties ties;
  std::erase_if(leftovers, [&](const auto& each) {
    const bool ends = each.second.launch->end_with(ending);
    if (ends) ties.insert(each.second.ties.begin(), each.second.ties.end());
    return ends;
  });
  return ties;
}

}  // namespace gpuheap
