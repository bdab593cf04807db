#include "heap/placement.hpp"

#include <utility>

namespace gpuheap {
namespace {

// The small arena grows freely up to this size, or this share of the large one. Beyond that, small
// blocks first use what the large arena has idle.
constexpr std::size_t kSmallAllowance = 8 * MiB;
constexpr std::size_t kSmallShare = 256;

// The best fit in `index` that was freed by `horizon`. Giving up after a few candidates keeps an
// allocation's time independent of the number of fragments; it costs growth, never a failure,
// since at the limit the heap waits until every candidate qualifies.
Extent* best_fit(const SizeIndex& index, const Placement::Wish& wish, Epoch horizon) {
  constexpr int kCandidates = 16;
  for (const std::size_t padding : {std::size_t{0}, wish.alignment}) {
    auto at = index.lower_bound({wish.size + padding, 0});
    for (int tried = 0; at != index.end() && tried < kCandidates; ++at, ++tried) {
      const Extent& extent = *at->second;
      const bool fits = round_up(extent.span.begin, wish.alignment) + wish.size <= extent.span.end;
      if (fits && extent.epoch <= horizon) return at->second;
    }
  }
  return nullptr;
}

Place single(Extent& extent) { return {.address = extent.span.begin, .pieces = &extent}; }

}  // namespace

Place Placement::take(const Wish& wish, Source source) {
  return wish.size <= kLargestSmall ? take_small(wish, source) : take_large(wish, source);
}

void Placement::give_back(const Place& place, Lane& lane, Epoch epoch) {
  for (Extent* piece = place.pieces; piece != nullptr;) {
    extents_.free(*std::exchange(piece, piece->next_piece), lane, epoch);
  }
  if (place.view != nullptr) views_.release(*place.view, lane, epoch);
}

Place Placement::take_small(const Wish& wish, Source source) {
  if (const Place place = take_own_fit(wish, Arena::Small)) return place;
  if (adopt_small(wish, source)) return take_own_fit(wish, Arena::Small);

  const std::size_t allowance =
      std::max(kSmallAllowance, backing_.held(Arena::Large) / kSmallShare);
  if (backing_.stitching() && backing_.held(Arena::Small) >= allowance) {
    if (const Place place = borrow_from_large(wish, source)) return place;
  }
  if (source != Source::Growth || !wish.may_grow) return {};

  const std::size_t padded = round_up(wish.size, wish.alignment);
  Extent* site = backing_.growth_site(Arena::Small, padded);
  if (backing_.grow(Arena::Small, site, padded, wish.ceiling, wish.lane) != nullptr) {
    return take_small(wish, source);
  }
  return borrow_from_large(wish, source);
}

Place Placement::take_large(const Wish& wish, Source source) {
  if (const Place place = take_own_fit(wish, Arena::Large)) return place;
  if (source == Source::Growth) return grow_large(wish);
  // A lane that stitches its own memory before it takes another's keeps the heap smallest. But
  // lanes that have traded memory own interleaved scraps, and map new views of them for ever. Once
  // that shows, another lane's memory in one piece comes first.
  constexpr std::uint64_t kRestless = 512;
  if (source == Source::Own && timeline_.several_streams() &&
      backing_.mapping_calls_since_growth() >= kRestless) {
    return carry_out(
        plan_block(finder(wish, source).likely_runs(), wish.size, wish.alignment, nullptr));
  }
  return carry_out(plan(finder(wish, source).likely_runs(), wish));
}

Place Placement::take_own_fit(const Wish& wish, Arena arena) {
  Extent* fit = best_fit(wish.lane.free.in(arena), wish, kForever);
  if (fit == nullptr) return {};
  const Address begin = round_up(fit->span.begin, wish.alignment);
  return single(extents_.take(*fit, {begin, begin + wish.size}));
}

// Large blocks are cut from the low end of an extent and these from the high end, so that they
// gather in few pages instead of pinning one between every two large blocks.
Place Placement::borrow_from_large(const Wish& wish, Source source) {
  for (const Lane* owner : timeline_.lanes()) {
    Extent* fit = best_fit(owner->free.in(Arena::Large), wish, horizon(*owner, wish, source));
    if (fit == nullptr) continue;
    const Address begin = round_down(fit->span.end - wish.size, wish.alignment);
    return single(extents_.take(*fit, {begin, begin + wish.size}));
  }
  return {};
}

// Takes up to a page from another lane, so that the next small requests find memory of their own.
bool Placement::adopt_small(const Wish& wish, Source source) {
  for (const Lane* owner : timeline_.lanes()) {
    if (owner == &wish.lane) continue;
    Extent* fit = best_fit(owner->free.in(Arena::Small), wish, horizon(*owner, wish, source));
    if (fit == nullptr) continue;
    const Address begin = round_up(fit->span.begin, wish.alignment);
    Extent& adopted = extents_.take(*fit, {begin, std::min(begin + kGranule, fit->span.end)});
    extents_.free(adopted, wish.lane, kClean);
    return true;
  }
  return false;
}

Place Placement::grow_large(const Wish& wish) {
  // New pages can change which run comes first in the plan, which may then fall short again. The
  // search must then see all that was grown, or it would grow without end.
  Extent* grown = nullptr;
  for (int growths = 0;; ++growths) {
    RunFinder search = finder(wish, Source::Growth);
    const std::vector<Run> runs = growths < 2 ? search.likely_runs(grown) : search.all_runs();
    const StitchPlan found = plan(runs, wish);
    if (found.shortfall == 0 || !wish.may_grow) return carry_out(found);

    Extent* site = backing_.growth_site(Arena::Large, wish.size);
    std::size_t shortfall = found.shortfall;
    for (const Run& run : runs) {
      if (site == nullptr || run.span.end != site->span.begin) continue;
      const Address end = round_up(run.span.begin, wish.alignment) + wish.size;
      shortfall = std::min(shortfall, end - run.span.end);
    }
    // Plain segments promise less alignment than pages do.
    if (site == nullptr && wish.alignment > 2 * kMinAlignment) shortfall += wish.alignment;
    grown = backing_.grow(Arena::Large, site, shortfall, wish.ceiling, wish.lane);
    if (grown == nullptr) return {};
  }
}

Place Placement::carry_out(const StitchPlan& plan) {
  if (plan.shortfall > 0) return {};
  const Run& head = plan.pieces.front();
  if (plan.pieces.size() == 1) return single(extents_.take(*head.first, head.span));

  std::vector<Span> homes;
  homes.reserve(plan.pieces.size());
  for (const Run& piece : plan.pieces) homes.push_back(piece.span);
  homes.front().begin = pages_.floor(homes.front().begin);
  homes.back().end = pages_.ceiling(homes.back().end);
  const std::size_t offset = head.span.begin - homes.front().begin;

  View& view = views_.acquire(std::move(homes));  // Can fail, so nothing is taken before it.
  Place place{.address = view.span.begin + offset, .view = &view};
  Extent** link = &place.pieces;
  for (const Run& piece : plan.pieces) {
    *link = &extents_.take(*piece.first, piece.span);
    link = &(*link)->next_piece;
  }
  return place;
}

Epoch Placement::horizon(const Lane& owner, const Wish& wish, Source source) {
  if (&owner == &wish.lane) return kForever;
  return source == Source::Own ? kClean : Timeline::horizon(owner);
}

// The small arena's idle pages come last, when the only other choice is growth.
RunFinder Placement::finder(const Wish& wish, Source source) const {
  const auto usable = [&wish, source](const Extent& extent) {
    return extent.epoch <= horizon(*extent.lane, wish, source);
  };
  return {timeline_.lanes(), backing_.stitching() ? &pages_ : nullptr, wish.size,
          /*with_small_arena=*/source == Source::Growth, usable};
}

StitchPlan Placement::plan(std::vector<Run> runs, const Wish& wish) const {
  return plan_block(std::move(runs), wish.size, wish.alignment,
                    backing_.stitching() && wish.may_stitch ? &pages_ : nullptr);
}

}  // namespace gpuheap
