#pragma once

// Choosing a slab. Nobody owns one and nobody waits for one: warps that want the same class tend to
// choose the same slab, so that few are partly full, and they scatter as far as they collide.

#include "index.cuh"

namespace gpuheap::device {

constexpr u32 kNoSlab = ~0U;

struct Candidate {
  u32 slab = kNoSlab;
  u32 list = kNoList;  // `kNoList` if the whole arena had nothing to offer.
};

struct SlabRequest {
  u32 size_class;
  u32 slots;
  u32 lanes;      // How many of this warp still want the class,
  u32 rank;       // and which of them this one is.
  u32 scatter;    // Over how many slabs the warps that want it should spread.
  u32 warp_roll;  // Places the warp among those.
  u32 team_roll;  // Chooses among the partly full slabs.
};

// Returns how many slabs to leave to other warps. Warps that scatter open more slabs than they
// fill, so a class may scatter over only a part of the empty slabs. The more classes a warp asks
// for, the smaller that part is.
GPUHEAP_INLINE u32 slabs_to_skip(const SlabRequest& request, u32 empty_groups) {
  const u32 affordable =
      request.lanes >= request.slots ? request.scatter : 1 + empty_groups * request.lanes / 8;
  return request.rank / request.slots +
         scale(request.warp_roll, smaller(request.scatter, affordable));
}

GPUHEAP_INLINE u32 any_one(u64 bits, u32 rolled) {
  return nth_one(bits, scale(rolled, count_ones(bits)));
}

// The slab is `kNoSlab` if a summary was out of date.
GPUHEAP_INLINE Candidate choose_in_shard(Layout layout, const SlabRequest& request, u32 shard,
                                         u32 shards, u64 partial_groups, u64 empty_groups) {
  u32 skip = slabs_to_skip(request, count_ones(empty_groups));
  if (partial_groups != 0) {
    const u32 group = shard + shards * any_one(partial_groups, request.team_roll);
    const Listing partial(layout, request.size_class, group);
    const u64 slabs = load(partial.word());
    if (slabs == 0) {
      partial.drop_from_summary();
      return {kNoSlab, request.size_class};
    }
    // As empty slabs become scarce, more lanes must share the partly full ones before an empty one
    // is opened.
    if (skip * count_ones(empty_groups) < 16 * count_ones(partial_groups) * count_ones(slabs)) {
      return {group * kGroupSlabs + any_one(slabs, request.team_roll << 12), request.size_class};
    }
  }
  for (;;) {
    const u32 group = shard + shards * lowest_one(empty_groups);
    const Listing empty(layout, kEmptyList, group);
    const u64 slabs = load(empty.word());
    if (slabs == 0) {
      empty.drop_from_summary();
      return {kNoSlab, kEmptyList};
    }
    empty_groups &= empty_groups - 1;
    if (skip >= count_ones(slabs) && empty_groups != 0) {
      skip -= count_ones(slabs);
      continue;
    }
    const u32 start = request.size_class * 27;  // Keeps the classes out of each other's way.
    const u32 place = start + nth_one(rotate_down(slabs, start), skip % count_ones(slabs));
    return {group * kGroupSlabs + place % kGroupSlabs, kEmptyList};
  }
}

// Looks in `shard`, then in all from a random one on, and leaves `shard` where it found something.
GPUHEAP_INLINE Candidate choose_slab(Layout layout, const SlabRequest& request, u32& shard,
                                     u32 shards) {
  for (u32 visited = 0; visited <= shards; ++visited) {
    const u64* summaries = layout.group(shard).summaries;
    const u64 empty_groups = load(summaries[kEmptyList]);
    const u64 partial_groups = load(summaries[request.size_class]);
    if ((empty_groups | partial_groups) != 0) {
      return choose_in_shard(layout, request, shard, shards, partial_groups, empty_groups);
    }
    shard = visited == 0 ? scale(request.warp_roll << 12, shards) : shard + 1;
    if (shard == shards) shard = 0;
  }
  return {};
}

}  // namespace gpuheap::device
