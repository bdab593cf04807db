#include "pool/run_finder.hpp"

#include <ranges>

namespace gpuheap {
namespace {

constexpr std::size_t kWorthALook = kLargestSmall / 2;
constexpr std::size_t kPatience = 256;

}  // namespace

std::vector<Run> RunFinder::likely_runs(Extent* also) {
  if (also != nullptr) {
    add_run_of(*also);
    reported_.insert(also);
  }
  search(kPatience);
  return std::move(runs_);
}

std::vector<Run> RunFinder::all_runs() {
  search(kUnlimited);
  return std::move(runs_);
}

void RunFinder::search(std::size_t patience) {
  for (const StreamCache* owner : caches_) {
    search(owner->free.in(Region::Large), patience);
    if (with_small_region_) search(owner->free.in(Region::Small), patience);
  }
}

// Only an extent that brings whole pages which the request still needs costs no patience.
void RunFinder::search(const SizeIndex& index, std::size_t patience) {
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

void RunFinder::add_run_of(Extent& extent) {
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

bool RunFinder::usable(const Extent* extent) const {
  return extent != nullptr && extent->state == Extent::State::Free && usable_(*extent);
}

}  // namespace gpuheap
