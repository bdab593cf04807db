#pragma once

#include "runs.cuh"

namespace gpuheap::device {

// The slot that starts at an address, live or not. The slab is `kNoSlab` if there is none.
struct Place {
  u32 slab = kNoSlab;
  u32 slot = 0;
  State seen{};  // The slab's state when the slot was worked out from its class.
};

GPUHEAP_INLINE Place place_of(Layout layout, u64 address) {
  const u64 offset = address - layout.address(0);
  if (offset / kSlabBytes >= layout.control().slabs) return {};
  const auto slab = static_cast<u32>(offset / kSlabBytes);
  const auto within = static_cast<u32>(offset % kSlabBytes);
  const State state{load(layout.record(slab).state)};
  const u32 size_class = state.size_class();
  const Shape shape = shape_of(size_class);
  const u32 slot = within / shape.slot_bytes;
  if (size_class == kUnused || size_class > kRunHead) return {};
  if (slot * shape.slot_bytes != within || slot >= shape.slots) return {};
  return {slab, slot, state};
}

// Returns whether the slot was live. Lanes whose slots are as far apart as they are themselves
// share one atomic operation. Two that free the same slot never do, so only one of them succeeds.
template <class Lanes>
GPUHEAP_INLINE bool clear_slot(Layout layout, const Lanes& warp, Place place, bool valid) {
  u64& word = layout.record(valid ? place.slab : 0).live[place.slot / 64];
  const u32 shift = place.slot % 64 + 32 - warp.lane();
  const u32 team = warp.lanes_with(valid ? reinterpret_cast<u64>(&word) << 7 | shift : u64{0});
  u64 before = 0;
  if (valid && warp.lane() == lowest_one(team)) {
    before = fetch_and(word, ~(u64{team} >> warp.lane() << place.slot % 64));
  }
  return (warp.from_lane(lowest_one(team), before) & bit(place.slot % 64)) != 0;
}

// A live block keeps its slab's class from changing, but the pointer may be no live block. So the
// lanes that free in one slab share a pin on it, and a lane clears a bit only if the class under
// the pin is the one that it saw. A slab seen without blocks is not pinned, or a stream of bad
// frees could keep it from other classes.
template <class Lanes>
GPUHEAP_INLINE void deallocate(Layout layout, u64 address) {
  if (address == 0) return;
  const Lanes warp;
  const Place place = place_of(layout, address);
  warp.synchronize();
  publish();  // No write to the block may arrive after those of its next owner.

  const bool may_be_live = place.seen.count() != 0;
  const u32 team = warp.lanes_with(may_be_live ? layout.address(place.slab) : u64{0});
  const bool leads = may_be_live && warp.lane() == lowest_one(team);
  const State pinned{leads ? fetch_add(layout.record(place.slab).state, State::kPin) : 0};
  const u32 size_class = warp.from_lane(lowest_one(team), pinned.size_class());
  warp.synchronize();  // This passes on to all lanes the writes that one lane has acquired.
  const bool was_live =
      clear_slot(layout, warp, place, may_be_live && size_class == place.seen.size_class());
  const u32 freed = count_ones(warp.ballot(was_live) & team);
  warp.synchronize();

  if (leads) {
    if (freed != 0 && size_class == kRunHead) {
      const auto length = static_cast<u32>(slabs_for(layout.record(place.slab).run_bytes));
      publish();
      release_body(layout, place.slab + 1, place.slab + length);
    }
    give_back(layout, place.slab, State::kPin + freed);
  }
  if (!was_live) {
    Counters& counters = layout.control().counters;
    fetch_add(place.slab == kNoSlab ? counters.invalid_frees : counters.double_frees, u64{1});
    exchange(counters.last_bad_free, address);
  }
}

}  // namespace gpuheap::device
