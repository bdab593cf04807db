#pragma once

// Blocks larger than a slab are runs of empty slabs. They are taken from the arena's high end, away
// from the small blocks, and each lane finds its own.

#include "search.cuh"

namespace gpuheap::device {

// The highest `length` slabs below `top` that are listed as empty, and that end a multiple of
// `grid` below the arena's end.
GPUHEAP_INLINE u32 find_run(Layout layout, u32 top, u32 length, u32 grid) {
  const u32 slabs = layout.control().slabs;
  for (u32 bottom = top; top >= length;) {
    if (top - bottom >= length) return top - length;
    const u32 in_group = (bottom - 1) % kGroupSlabs + 1;
    const u64 below = load(Listing(layout, kEmptyList, (bottom - 1) / kGroupSlabs).word())
                      << (kGroupSlabs - in_group);
    if (leading_zeros(below) == 0) {
      bottom -= leading_zeros(~below);
    } else {
      const u32 passed = slabs - bottom + smaller(leading_zeros(below), in_group);
      top = bottom = slabs - smaller(divide_up(passed, grid) * grid, slabs);
    }
  }
  return kNoSlab;
}

GPUHEAP_INLINE u32 end_of_group(u32 slab) { return (slab / kGroupSlabs + 1) * kGroupSlabs; }

// Gives up slabs that are the body of a run. It enters them into the list a group at a time.
GPUHEAP_INLINE void release_body(Layout layout, u32 slab, u32 end) {
  while (slab < end) {
    const Listing empty(layout, kEmptyList, slab / kGroupSlabs);
    u64 emptied = 0;
    for (const u32 stop = smaller(end_of_group(slab), end); slab < stop; ++slab) {
      const State before{fetch_add(layout.record(slab).state, ~u64{0})};
      if (before.count() == 1) emptied |= bit(slab % kGroupSlabs);
    }
    if (emptied != 0) empty.add(emptied);
  }
}

// Slabs are claimed from the top down, so that two lanes that want the same run collide at once.
GPUHEAP_INLINE bool claim_run(Layout layout, u32 head, u32 end) {
  for (u32 slab = end; slab-- > head;) {
    u64& word = layout.record(slab).state;
    const State before{load(word)};
    const State after = State::of(slab == head ? kRunHead : kRunBody, 1);
    if (!before.empty() || compare_and_swap(word, before.word, after.word) != before.word) {
      relist(layout, slab, kEmptyList, kNoList);
      publish();
      release_body(layout, slab + 1, end);
      return false;
    }
  }
  for (u32 slab = head; slab < end; slab = end_of_group(slab)) {
    Listing(layout, kEmptyList, slab / kGroupSlabs)
        .remove(low_bits(end - slab) << slab % kGroupSlabs);
  }
  return true;
}

// A run first tries the places that are multiples of its length, so that runs of one length tile
// the arena in whatever order they come. Each collision doubles how far it may jump ahead.
GPUHEAP_INLINE u64 allocate_run(Layout layout, u64 nbytes, u32 seed) {
  const u32 slabs = layout.control().slabs;
  if (slabs_for(nbytes) > slabs) return 0;
  const auto length = static_cast<u32>(slabs_for(nbytes));
  const u32 places = slabs / length;
  u32 top = slabs;
  u32 grid = length;
  for (u32 round = 0, scatter = 1, misses = 0; round < kMostRounds; ++round) {
    const u32 head = find_run(layout, top, length, grid);
    if (head != kNoSlab) {
      if (claim_run(layout, head, head + length)) {
        layout.record(head).run_bytes = nbytes;
        publish();  // A stray free that finds the bit must find this length too.
        fetch_or(layout.record(head).live[0], 1);
        return layout.address(head);
      }
      scatter = smaller(2 * scatter, places);
      top = slabs - ((slabs - head) / length + scale(roll(seed, round), scatter)) % places * length;
      grid = length;
    } else if (top != slabs) {
      top = slabs;
    } else if (grid != 1) {
      grid = 1;
    } else if (misses < kPatience) {
      pause_briefly(misses++);
    } else {
      break;
    }
  }
  return 0;
}

}  // namespace gpuheap::device
