#include "driver/cuda/graph_ties.hpp"

#include <map>
#include <mutex>
#include <set>

#include "base/error.hpp"
#include "driver/cuda/api.hpp"

namespace gpuheap {
namespace {

struct Knot {
  CUuserObject object;
  std::weak_ptr<Tie> tie;  // It expires with the user object.
};

struct TiedGraph {
  std::vector<Knot> knots;
  Ties untied;
  int copiers = 0;  // Several threads may copy one graph at once.
};

std::mutex mutex;
auto& graphs = *new std::map<CUgraph, TiedGraph>;
auto& kept_for_good = *new std::set<Tie, std::owner_less<>>;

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

}  // namespace

void tie_to_graph(CUgraph graph, const Tie& tie) {
  const Knot knot = make_knot(graph, tie);
  const std::lock_guard guard(mutex);
  std::vector<Knot>& knots = graphs[graph].knots;
  std::erase_if(knots, [](const Knot& each) { return each.tie.expired(); });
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
  graphs.erase(graph);
}

Untied::Untied(CUgraph graph) : graph_(graph) {
  const Unwatched own_calls;
  const std::lock_guard guard(mutex);
  TiedGraph& tied = graphs[graph];
  if (tied.copiers++ == 0) {
    for (const Knot& knot : std::exchange(tied.knots, {})) {
      const std::shared_ptr<Tie> tie = knot.tie.lock();
      if (tie != nullptr &&
          cuda().cuGraphReleaseUserObject(graph, knot.object, 1) == CUDA_SUCCESS) {
        tied.untied.push_back(*tie);
      }
    }
  }
  ties_ = tied.untied;
}

Untied::~Untied() {
  const std::lock_guard guard(mutex);
  const auto found = graphs.find(graph_);
  if (found == graphs.end() || --found->second.copiers > 0) return;
  for (const Tie& tie : std::exchange(found->second.untied, {})) {
    ignoring_errors([&] { found->second.knots.push_back(make_knot(graph_, tie)); });
  }
  if (found->second.knots.empty()) graphs.erase(found);
}

}  // namespace gpuheap
