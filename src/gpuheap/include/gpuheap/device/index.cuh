#pragma once

// Which slabs can take a block. There is one list of empty slabs, and one a class of slabs that are
// partly full. A list has a bit a slab, and above that a summary with a bit a group.
//
// Groups are dealt to shards in turn, and each shard has its own summaries. A warp looks in its
// home shard first, so warps seldom meet, and all fill the arena from its low end.
//
// A slab's state is the truth. A list may name a slab that no longer belongs in it, and whoever
// notices takes it out. It misses none for longer than a call, because entering follows the change
// of state, and leaving is followed by a second look.

#include "layout.cuh"

namespace gpuheap::device {

constexpr u32 kEmptyList = 0;
constexpr u32 kNoList = ~0U;

// A search that finds nothing is repeated this often, with pauses, since the only room there is may
// be on its way into a list.
constexpr u32 kPatience = 5;

// This bounds every retry loop. A lane loses a round only when another thread wins it, so the bound
// is far away in practice.
constexpr u32 kMostRounds = 1 << 16;

GPUHEAP_INLINE u32 list_of(State state, u32 slots) {
  if (state.count() == 0) return state.pinned() ? kNoList : kEmptyList;
  return state.count() < slots ? state.size_class() : kNoList;
}

GPUHEAP_INLINE u32 list_of(State state) {
  return list_of(state, shape_of(state.size_class()).slots);
}

// A shard of 16 groups is 64 MiB, beside which its partly full slabs are little. More than 128
// shards would only lengthen a search, but a summary has 64 bits.
GPUHEAP_INLINE u32 shards_for(u32 groups) {
  return larger(smaller(divide_up(groups, 16), 128), divide_up(groups, 64));
}

// One group's part of a list.
class Listing {
 public:
  GPUHEAP_INLINE Listing(Layout layout, u32 list, u32 group)
      : layout_(layout), list_(list), group_(group) {}

  [[nodiscard]] GPUHEAP_INLINE u64& word() const { return layout_.group(group_).lists[list_]; }

  GPUHEAP_INLINE void add(u64 slabs) const {
    publish();
    if (fetch_or(word(), slabs) != 0) return;
    const u32 shards = layout_.control().shards;
    publish();
    fetch_or(summary(shards), bit(group_ / shards));
  }

  // The caller must hold these slabs, or look at their states again afterwards.
  GPUHEAP_INLINE void remove(u64 slabs) const {
    if (fetch_and(word(), ~slabs) == slabs) drop_from_summary();
  }

  GPUHEAP_INLINE void drop_from_summary() const {
    const u32 shards = layout_.control().shards;
    fetch_and(summary(shards), ~bit(group_ / shards));
    if (load(word()) != 0) fetch_or(summary(shards), bit(group_ / shards));
  }

 private:
  [[nodiscard]] GPUHEAP_INLINE u64& summary(u32 shards) const {
    return layout_.group(group_ % shards).summaries[list_];
  }

  Layout layout_;
  u32 list_;
  u32 group_;
};

// Moves a slab between lists, either of which may be `kNoList`.
GPUHEAP_INLINE void relist(Layout layout, u32 slab, u32 from, u32 to) {
  if (from == to) return;
  const u32 group = slab / kGroupSlabs;
  const u64 own = bit(slab % kGroupSlabs);
  if (to != kNoList) Listing(layout, to, group).add(own);
  if (from == kNoList) return;
  const Listing old(layout, from, group);
  old.remove(own);
  if (list_of({load(layout.record(slab).state)}) == from) old.add(own);
}

// Takes slots, and perhaps a `State::kPin`, off a slab. They kept its class from changing.
GPUHEAP_INLINE void give_back(Layout layout, u32 slab, u64 held) {
  const State before{fetch_add(layout.record(slab).state, 0 - held)};
  const u32 slots = shape_of(before.size_class()).slots;
  relist(layout, slab, list_of(before, slots), list_of({before.word - held}, slots));
}

}  // namespace gpuheap::device
