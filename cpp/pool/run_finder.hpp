#pragma once

#include <functional>
#include <ranges>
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
  std::vector<Run> likely_runs(Extent* also = nullptr) {
    if (also != nullptr) {
      add_run_of(*also);
      reported_.insert(also);
    }
    search(kPatience);
    return std::move(runs_);
  }

  std::vector<Run> all_runs() {
    search(kUnlimited);
    return std::move(runs_);
  }

 private:
  static constexpr std::size_t kWorthALook = kLargestSmall / 2;
  static constexpr std::size_t kPatience = 256;

  void search(std::size_t patience) {
    for (const StreamCache* owner : caches_) {
      search(owner->free.in(Region::Large), patience);
      if (with_small_region_) search(owner->free.in(Region::Small), patience);
    }
  }

  // Only an extent that brings whole pages which the request still needs costs no patience.
  void search(const SizeIndex& index, std::size_t patience) {
    const bool crowded = index.size() > patience;
    std::size_t in_whole_pages = 0;
    for (const auto& [key, extent] : std::views::reverse(index)) {
      if (extent->span.size() < kWorthALook) return;
      const std::size_t runs_before = runs_.size();
      if (usable(extent) && !reported_.contains(extent)) add_run_of(*extent);
      if (crowded && pages_ != nullptr && runs_.size() > runs_before && in_whole_pages < size_) {
        const Span run = runs_.back().span;
        if (const Span whole{pages_->ceiling(run.begin), pages_->floor(run.end)};
            whole.begin < whole.end) {
          in_whole_pages += whole.size();
          continue;
        }
      }
      if (--patience == 0) return;
    }
  }

  void add_run_of(Extent& extent) {
    Extent* first = &extent;
    while (usable(first->before)) first = first->before;
    const Extent* last = &extent;
    while (usable(last->after)) last = last->after;
    if (first != last) {
      for (const Extent* each = first; each != last->after; each = each->after) {
        if (each != &extent && each->span.size() >= kWorthALook) reported_.insert(each);
      }
    }
    Span span{first->span.begin, last->span.end};
    if (extent.region == Region::Small && pages_ != nullptr) {
      span = {pages_->ceiling(span.begin), pages_->floor(span.end)};
    }
    if (span.begin < span.end) runs_.push_back({span, first});
  }

  [[nodiscard]] bool usable(const Extent* extent) const {
    return extent != nullptr && extent->state == Extent::State::Free && usable_(*extent);
  }

  const std::vector<StreamCache*>& caches_;
  const PageTable* pages_;
  std::size_t size_;
  bool with_small_region_;
  Usable usable_;
  std::vector<Run> runs_;
  std::unordered_set<const Extent*> reported_;  // Of those that the search may meet again.
};

}  // namespace gpuheap
