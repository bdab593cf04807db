#include "driver/cuda/graph_ties.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <ranges>

#include "base/error.hpp"
#include "driver/cuda/api.hpp"

namespace gpuheap {
namespace {

struct Knot {
  CUuserObject object;
  std::weak_ptr<Tie> tie;  // It expires with the user object.
};

bool has_expired(const Knot& knot) { return knot.tie.expired(); }

struct TiedGraph {
  std::vector<Knot> knots;
  Ties untied;
  int copiers = 0;  // Several threads may copy one graph at once.
};

std::mutex mutex;
auto& tied_graphs = *new std::map<CUgraph, TiedGraph>;
auto& kept_for_good = *new Ties;

Knot make_knot(CUgraph graph, const Tie& tie) {
  using Owned = std::shared_ptr<Tie>;
  const Unwatched own_calls;
  auto* owned = new Owned(std::make_shared<Tie>(tie));  // An error leaves it to live for good.
  Knot knot{nullptr, *owned};
  const auto when_gone = [](void* gone) { delete static_cast<Owned*>(gone); };
  GPUHEAP_CUDA(cuUserObjectCreate, &knot.object, owned, when_gone, 1,
               CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  GPUHEAP_CUDA(cuGraphRetainUserObject, graph, knot.object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  return knot;
}

// No call tells when a graph inside another one goes.
void forget_dead_graphs_now_and_then() {
  static std::size_t due_at = 0;
  if (tied_graphs.size() < due_at) return;
  std::erase_if(tied_graphs, [](const auto& entry) {
    return entry.second.copiers == 0 && std::ranges::all_of(entry.second.knots, has_expired);
  });
  due_at = 2 * (tied_graphs.size() + 1);
}

void untie(CUgraph graph, TiedGraph& tied) {
  for (const Knot& knot : std::exchange(tied.knots, {})) {
    const std::shared_ptr<Tie> tie = knot.tie.lock();
    if (tie != nullptr && cuda().cuGraphReleaseUserObject(graph, knot.object, 1) == CUDA_SUCCESS) {
      tied.untied.insert(*tie);
    }
  }
}

}  // namespace

void tie_to_graph(CUgraph graph, const Tie& tie) {
  const Knot knot = make_knot(graph, tie);
  const std::lock_guard guard(mutex);
  forget_dead_graphs_now_and_then();
  std::vector<Knot>& knots = tied_graphs[graph].knots;
  std::erase_if(knots, has_expired);
  knots.push_back(knot);
}

void tie_all_to_graph(CUgraph graph, const Ties& ties) noexcept {
  for (const Tie& tie : ties) ignoring_errors([&] { tie_to_graph(graph, tie); });
}

void keep_for_good(const Ties& ties) noexcept {
  const std::lock_guard guard(mutex);
  kept_for_good.insert(ties.begin(), ties.end());
}

void forget_ties_of(CUgraph graph) {
  const std::lock_guard guard(mutex);
  tied_graphs.erase(graph);
}

Untied::Untied(const Graphs& graphs) {
  const Unwatched own_calls;
  const std::lock_guard guard(mutex);
  for (CUgraph graph : graphs) {
    TiedGraph& tied = tied_graphs[graph];
    if (tied.copiers++ == 0) untie(graph, tied);
    ties_[graph] = tied.untied;
  }
}

Ties Untied::all() const {
  Ties all;
  for (const auto& [graph, ties] : ties_) all.insert(ties.begin(), ties.end());
  return all;
}

Untied::~Untied() {
  const std::lock_guard guard(mutex);
  for (CUgraph graph : std::views::keys(ties_)) {
    const auto found = tied_graphs.find(graph);
    if (found == tied_graphs.end() || --found->second.copiers > 0) continue;
    for (const Tie& tie : std::exchange(found->second.untied, {})) {
      ignoring_errors([&] { found->second.knots.push_back(make_knot(graph, tie)); });
    }
    if (found->second.knots.empty()) tied_graphs.erase(found);
  }
}

}  // namespace gpuheap
