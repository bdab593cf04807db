#pragma once

#include "pool/backing.hpp"

namespace gpuheap {

// Pages that are mapped into large reserved ranges, one by one. Any idle page can be given back.
class PageBacking final : public Backing {
 public:
  PageBacking(Resources& resources, Extents& extents) : Backing(resources, extents) {}

  [[nodiscard]] const PageTable* pages() const override { return &resources_.pages.table(); }
  [[nodiscard]] Span allocation_around(Span used) const override { return used; }
  bool can_release() override { return true; }

  Extent* grow(const PlacementRequest& request, Region region, std::size_t shortfall,
               std::span<const Run> runs) override {
    Extent& site = vacancy_for(region, round_up(std::max(request.size, shortfall), kGranule));
    // A run that ends where the new pages begin holds the block with them, and needs no stitch.
    for (const Run& run : runs) {
      if (run.span.end != site.span.begin) continue;
      const Address end = round_up(run.span.begin, request.alignment) + request.size;
      shortfall = std::min(shortfall, end - run.span.end);
    }
    return grow_into(site.span, request, region, shortfall, [&](auto size, auto page_size) {
      const Span span{site.span.begin, site.span.begin + size};
      const bool committed = resources_.pages.commit(span, page_size, region);
      return committed ? &extents_.take(site, span) : nullptr;
    });
  }

  void release_idle(StreamCache& settled, const Unlocked& /*unlocked*/) override {
    resources_.pages.aliases().drop_unused();
    std::map<Span, Extent*> idle;
    for (const SizeIndex& index : settled.free) {
      for (auto at = index.lower_bound({kGranule, 0}); at != index.end(); ++at) {
        const Span free = at->second->span;
        const Span whole{pages()->ceiling(free.begin), pages()->floor(free.end)};
        if (whole.begin < whole.end) idle[whole] = at->second;
      }
    }
    for (const auto& [span, extent] : idle) {
      resources_.pages.release(span);
      held_.in(extent->region) -= span.size();
      extents_.vacate(extents_.take(*extent, span));
    }
  }

 private:
  Extent& vacancy_for(Region region, std::size_t size) {
    if (Extent* site = extents_.find_vacant(region, size)) return *site;
    const std::size_t usual =
        region == Region::Small ? GiB : 2 * resources_.ledger.budget(kUnlimited);
    const std::size_t reserved = round_up(std::max(usual, size), kGranule);
    Extent& range =
        extents_.add_range(resources_.pages.reserve(reserved, PageStore::Owner::Pool), region);
    extents_.vacate(range);
    return range;
  }
};

}  // namespace gpuheap
