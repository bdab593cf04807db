#include "heap/backing.hpp"

#include <bit>

namespace gpuheap {
namespace {

// A page costs the same driver time whatever its size, and each free extent strands up to a page at
// either end. Pages that are a fixed share of the heap keep both costs in proportion.
constexpr std::size_t kPagesPerHeap = 256;
// Near the end of the device or the limit, what is stranded decides whether the job fits.
constexpr std::size_t kPagesPerRoom = 1024;
constexpr std::size_t kLargestPage = 16 * MiB;

}  // namespace

std::size_t Backing::page_size(Arena arena, std::size_t shortfall, std::size_t ceiling) const {
  if (arena == Arena::Small) return kGranule;
  const std::size_t share = (held(Arena::Large) + shortfall) / kPagesPerHeap;
  if (share < 2 * kGranule) return kGranule;
  const std::size_t room = std::min(ledger_.room(ceiling), driver_.memory().free_bytes());
  return std::clamp(std::bit_floor(std::min(share, room / kPagesPerRoom)), kGranule, kLargestPage);
}

Extent* Backing::growth_site(Arena arena, std::size_t size) {
  if (!stitching_) return nullptr;
  const std::size_t needed = round_up(size, kGranule);
  if (Extent* site = extents_.find_vacant(arena, needed)) return site;
  const std::size_t usual = arena == Arena::Small ? GiB : 2 * ledger_.budget(kUnlimited);
  const std::size_t reserved = round_up(std::max(usual, needed), kGranule);
  const Address address = driver_.memory().reserve(reserved);
  Extent& range = extents_.add_range({address, address + reserved}, arena);
  extents_.vacate(range);
  return &range;
}

Extent* Backing::grow(Arena arena, Extent* site, std::size_t shortfall, std::size_t ceiling,
                      Lane& lane) {
  const std::size_t least = round_up(shortfall, kGranule);
  const std::size_t room = round_down(ledger_.room(ceiling), kGranule);
  if (least > room) return nullptr;

  const std::size_t page = page_size(arena, shortfall, ceiling);
  const Address begin = site != nullptr ? site->span.begin : 0;
  std::size_t usual = std::min(round_up(begin + shortfall, page) - begin, room);
  if (site != nullptr) usual = std::min(usual, site->span.size());
  const auto add = [&](std::size_t size) {
    return site != nullptr ? add_pages(*site, size, page) : add_segment(arena, size);
  };
  Extent* added = add(usual);
  if (added == nullptr && least < usual) added = add(least);
  if (added == nullptr) return nullptr;
  held_.in(arena) += added->span.size();
  mapping_calls_at_growth_ = ledger_.stats().mapping_calls;
  return &extents_.free(*added, lane, kClean);
}

Extent* Backing::add_pages(Extent& site, std::size_t size, std::size_t page) {
  const Span span{site.span.begin, site.span.begin + size};
  return pages_.commit(span, page, site.arena) ? &extents_.take(site, span) : nullptr;
}

Extent* Backing::add_segment(Arena arena, std::size_t size) {
  const std::optional<Address> address = driver_.memory().allocate_segment(size);
  if (!address) return nullptr;
  const Span span{*address, *address + size};
  ledger_.took(span, arena);
  return &extents_.add_range(span, arena);
}

void Backing::release_pages(Lane& settled) {
  std::map<Span, Extent*> idle;
  for (const SizeIndex& index : settled.free) {
    for (auto at = index.lower_bound({kGranule, 0}); at != index.end(); ++at) {
      const Span free = at->second->span;
      const Span whole{pages_.ceiling(free.begin), pages_.floor(free.end)};
      if (whole.begin < whole.end) idle[whole] = at->second;
    }
  }
  if (idle.empty()) return;

  std::vector<Span> doomed;
  doomed.reserve(idle.size());
  for (const auto& entry : idle) doomed.push_back(entry.first);
  views_.drop_views_of(doomed);
  for (const Span span : doomed) {
    Extent& extent = *idle.at(span);
    pages_.release(span);
    held_.in(extent.arena) -= span.size();
    extents_.vacate(extents_.take(extent, span));
  }
}

std::vector<Region> Backing::detach_segments(Lane& settled) {
  std::vector<Region> detached;
  for (auto next = extents_.ranges().begin(); next != extents_.ranges().end();) {
    const Extents::Range range = (next++)->second;
    Extent& first = *range.edge->after;
    if (first.lane != &settled || first.span != range.span) continue;
    held_.in(first.arena) -= range.span.size();
    detached.push_back({range.span, first.arena});
    extents_.remove_range(first);
  }
  return detached;
}

void Backing::reattach(const Region& refused_segment, Lane& settled) {
  const auto [span, arena] = refused_segment;
  held_.in(arena) += span.size();
  extents_.free(extents_.add_range(span, arena), settled, kClean);
}

void Backing::release_all() {
  views_.drop_all();
  for (const auto& [address, range] : extents_.ranges()) {
    if (stitching_) {
      pages_.release_range(range.span);
    } else {
      leftovers_.give_back([this, span = range.span] { driver_.memory().free_segment(span); });
      ledger_.gave_back(range.span, range.edge->arena);
    }
  }
}

}  // namespace gpuheap
