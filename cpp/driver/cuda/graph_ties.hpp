#pragma once

// Objects that must last as long as a graph, or any copy of it. CUDA's user objects do that.

#include <cuda.h>

#include <map>
#include <memory>
#include <set>
#include <vector>

namespace gpuheap {

// It may end on a thread of the driver's, where no CUDA call is allowed.
using Tie = std::shared_ptr<void>;
using Ties = std::set<Tie, std::owner_less<>>;
using Graphs = std::vector<CUgraph>;

void tie_to_graph(CUgraph graph, const Tie& tie);
// These two never throw. A tie that CUDA refuses is kept for good.
void tie_all_to_graph(CUgraph graph, const Ties& ties) noexcept;
void keep_for_good(const Ties& ties) noexcept;

// The handle may come to mean another graph. What is tied stays so, but `Untied` cannot take it.
// That matters, since CUDA lets any graph release a user object, whether it holds it or not.
void forget_ties_of(CUgraph graph);

// Takes the ties off some graphs while it lasts. A copy that is made meanwhile gets none from CUDA,
// so the caller must keep them for that copy.
class Untied {
 public:
  explicit Untied(const Graphs& graphs);
  Untied(const Untied&) = delete;
  Untied& operator=(const Untied&) = delete;
  ~Untied();

  [[nodiscard]] const std::map<CUgraph, Ties>& by_graph() const { return ties_; }
  [[nodiscard]] Ties all() const;

 private:
  std::map<CUgraph, Ties> ties_;
};

}  // namespace gpuheap
