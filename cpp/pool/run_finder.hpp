#pragma once

#include <functional>
#include <unordered_set>

#include "pool/stitch_plan.hpp"

namespace gpuheap {

// One search for the runs that a large request may be placed in. Free neighbours of different
// caches are not merged, so they are joined here.
class RunFinder {
 public:
  using Usable = std::function<bool(const Extent& free)>;

  // `pages` is null in a heap of plain segments.
  RunFinder(const std::vector<StreamCache*>& caches, const PageTable* pages, std::size_t size,
            bool with_small_region, Usable usable)
      : caches_(caches),
        pages_(pages),
        size_(size),
        with_small_region_(with_small_region),
        usable_(std::move(usable)) {}

  // The runs of each cache's largest extents, and that of `also`. Their number does not depend on
  // how many holes the heap has. What is overlooked costs growth and never a failure, because at
  // the limit the heap gives back every idle page and grows anew.
  std::vector<Run> likely_runs(Extent* also = nullptr);
  std::vector<Run> all_runs();

 private:
  void search(std::size_t patience);
  void search(const SizeIndex& index, std::size_t patience);
  void add_run_of(Extent& extent);
  [[nodiscard]] bool usable(const Extent* extent) const;

  const std::vector<StreamCache*>& caches_;
  const PageTable* pages_;
  std::size_t size_;
  bool with_small_region_;
  Usable usable_;
  std::vector<Run> runs_;
  std::unordered_set<const Extent*> reported_;  // Of those that the search may meet again.
};

}  // namespace gpuheap
