#include "pool/backing.hpp"

#include <bit>

namespace gpuheap {
namespace {

// A page costs the same driver time whatever its size, and each free extent strands up to a page at
// either end. Pages that are a fixed share of the heap keep both costs in proportion.
constexpr std::size_t kPagesPerHeap = 256;
// Near the end of the device or the limit, what is stranded decides whether the job fits.
constexpr std::size_t kPagesPerRoom = 1024;
constexpr std::size_t kLargestPage = 16 * MiB;
// A tag's memory is there to be paused, which takes time for each page, and its blocks mostly last.
constexpr std::size_t kPagesPerTaggedBlock = 8;
constexpr std::size_t kLargestTaggedPage = 32 * MiB;

// Pages that are mapped into large reserved ranges, one by one. Any idle page can be given back.
class PageBacking final : public Backing {
 public:
  PageBacking(Resources& resources, Extents& extents, PoolRole role)
      : Backing(resources, extents, role) {}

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
    for (const auto& [span, extent] : idle) release_pages(*extent, span);
  }

 private:
  Extent& vacancy_for(Region region, std::size_t size) {
    if (Extent* site = extents_.find_vacant(region, size)) return *site;
    const std::size_t most =
        region == Region::Small ? GiB : 2 * resources_.ledger.budget(kUnlimited);
    const std::size_t usual =
        role_ == PoolRole::Main ? most : std::min(most, std::max(GiB, 4 * (held() + size)));
    const std::size_t reserved = round_up(std::max(usual, size), kGranule);
    Extent& range =
        extents_.add_range(resources_.pages.reserve(reserved, PageStore::Owner::Pool), region);
    extents_.vacate(range);
    return range;
  }
};

// Plain segments, as `cudaMalloc` gives them. Each is a range of its own, and goes back only whole.
class SegmentBacking final : public Backing {
 public:
  SegmentBacking(Resources& resources, Extents& extents, PoolRole role)
      : Backing(resources, extents, role) {}

  [[nodiscard]] const PageTable* pages() const override { return nullptr; }
  [[nodiscard]] Span allocation_around(Span used) const override {
    return extents_.range_around(used.begin)->span;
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

}  // namespace

std::unique_ptr<Backing> Backing::make(BackingKind kind, Resources& resources, Extents& extents,
                                       PoolRole role) {
  if (kind == BackingKind::Pages) return std::make_unique<PageBacking>(resources, extents, role);
  return std::make_unique<SegmentBacking>(resources, extents, role);
}

void Backing::release_pages(Extent& free, Span whole_pages) {
  resources_.pages.release(whole_pages);
  held_.in(free.region) -= whole_pages.size();
  extents_.vacate(extents_.take(free, whole_pages));
}

std::size_t Backing::page_size(Region region, std::size_t shortfall, std::size_t ceiling) const {
  if (region == Region::Small) return kGranule;
  // A job that can spill fits in any case. Large pages are the cheapest to move, and host pages can
  // be used again if all are alike.
  if (const Ledger& ledger = resources_.ledger; ledger.spill_size() > 0) {
    return std::clamp(std::bit_floor(ledger.budget(ceiling) / kPagesPerHeap), kGranule,
                      kLargestPage);
  }
  const std::size_t of_heap = (held(Region::Large) + shortfall) / kPagesPerHeap;
  const std::size_t of_block = role_ == PoolRole::Side ? shortfall / kPagesPerTaggedBlock : 0;
  const std::size_t share =
      std::max(std::min(of_heap, kLargestPage), std::min(of_block, kLargestTaggedPage));
  if (share < 2 * kGranule) return kGranule;
  const std::size_t room =
      std::min(resources_.ledger.room(ceiling), resources_.driver.memory().free_bytes());
  return std::max(std::bit_floor(std::min(share, room / kPagesPerRoom)), kGranule);
}

Extent* Backing::grow_into(Span vacant, const PlacementRequest& request, Region region,
                           std::size_t shortfall, const Take& take) {
  const std::size_t least = round_up(shortfall, kGranule);
  const std::size_t room = round_down(resources_.ledger.room(request.ceiling), kGranule);
  if (least > room) return nullptr;

  const std::size_t page = page_size(region, shortfall, request.ceiling);
  const std::size_t usual =
      std::min({round_up(vacant.begin + shortfall, page) - vacant.begin, room, vacant.size()});
  Extent* added = take(usual, page);
  if (added == nullptr && least < usual) added = take(least, page);
  if (added == nullptr) return nullptr;
  held_.in(region) += added->span.size();
  mapping_calls_at_growth_ = resources_.ledger.stats().mapping_calls;
  return &extents_.free(*added, request.cache, kClean);
}

}  // namespace gpuheap
