#pragma once

#include "pool/backing.hpp"

namespace gpuheap {

// Plain segments, as `cudaMalloc` gives them. Each is a range of its own, and goes back only whole.
class SegmentBacking final : public Backing {
 public:
  SegmentBacking(Resources& resources, Extents& extents) : Backing(resources, extents) {}

  [[nodiscard]] const PageTable* pages() const override { return nullptr; }
  [[nodiscard]] Span allocation_around(Span used) const override {
    return std::prev(extents_.ranges().upper_bound(used.begin))->second.span;
  }
  // Freeing a segment waits for the device, which would invalidate a capture.
  bool can_release() override { return !resources_.driver.captures().any_open(); }

  Extent* grow(const PlacementRequest& request, Region region, std::size_t shortfall,
               std::span<const Run> /*runs*/) override {
    // A segment promises less alignment than a page does.
    const bool pads = region == Region::Large && request.alignment > 2 * kMinAlignment;
    if (pads) shortfall += request.alignment;
    return grow_into({0, kUnlimited}, request, region, shortfall, [&](auto size, auto /*page*/) {
      const std::optional<Span> segment = resources_.pages.add_segment(size, region);
      return segment ? &extents_.add_range(*segment, region) : nullptr;
    });
  }

  void release_idle(StreamCache& settled, const Unlocked& unlocked) override {
    if (!can_release()) return;
    std::vector<Span> idle;
    for (auto next = extents_.ranges().begin(); next != extents_.ranges().end();) {
      const Extents::Range range = (next++)->second;
      Extent& first = *range.edge->after;
      if (first.cache != &settled || first.span != range.span) continue;
      held_.in(first.region) -= range.span.size();
      idle.push_back(range.span);
      extents_.remove_range(first);
    }
    if (idle.empty()) return;
    resources_.pages.release_segments(idle, unlocked, [&](Segment refused) {
      held_.in(refused.region) += refused.span.size();
      extents_.free(extents_.add_range(refused.span, refused.region), settled, kClean);
    });
  }
};

}  // namespace gpuheap
