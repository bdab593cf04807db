#pragma once

// Blocks of up to a slab. A lane first gets a ticket, by raising a slab's count, and is then sure
// to find a free slot in that slab. Lanes that want the same word share one atomic operation, and
// the loops keep the warp together, so that lanes with different sizes are served side by side.

#include "search.cuh"

namespace gpuheap::device {

struct Tickets {
  u32 first = 0;
  u32 count = 0;
};

GPUHEAP_INLINE Tickets draw_tickets(Layout layout, Candidate from, u32 size_class, u32 slots,
                                    u32 wanted) {
  u64& word = layout.record(from.slab).state;
  wanted = smaller(wanted, slots);
  State before{load(word)};
  State after = State::of(size_class, wanted);
  bool drawn = false;
  if (before.empty()) {
    const u64 expected = before.word;
    before.word = compare_and_swap(word, expected, after.word);
    drawn = before.word == expected;
  }
  if (!drawn) {
    if (before.size_class() != size_class || before.count() >= slots) {
      if (list_of(before) != from.list) relist(layout, from.slab, from.list, kNoList);
      return {};
    }
    wanted = smaller(wanted, slots - before.count());
    before.word = fetch_add(word, u64{wanted});
    after.word = before.word + wanted;
  }
  // Since the load, the slab may have filled, or emptied and gone to another class.
  const bool ours = after.size_class() == size_class;
  const u32 granted = ours ? smaller(wanted, slots - smaller(before.count(), slots)) : 0;
  const u32 its_slots = ours ? slots : shape_of(after.size_class()).slots;
  if (granted < wanted) give_back(layout, from.slab, wanted - granted);
  relist(layout, from.slab, list_of(before, its_slots), list_of(after, its_slots));
  return {before.count(), granted};
}

struct Seat {
  u32 slab = kNoSlab;
  u32 ticket = 0;
};

// When the lanes of one warp allocate together, other warps usually do too. So a warp scatters from
// the start as if this many warps made the same request.
constexpr u32 kExpectedWarps = 32;
constexpr u32 kWidestScatter = 1024;

template <class Lanes>
GPUHEAP_INLINE Seat find_seat(Layout layout, const Lanes& warp, u32 size_class, u32 slots) {
  const u32 shards = layout.control().shards;
  const u32 classmates = warp.lanes_with(size_class);
  u32 shard = warp.id() % shards;
  u32 scatter = 1 + (count_ones(classmates) - 1) * kExpectedWarps / slots;
  u32 team_size = smaller(slots, 32);  // How many lanes a partly full slab is likely to seat.
  u32 misses = 0;
  Seat seat;
  bool looking = true;
  for (u32 round = 0, waiting = classmates; waiting != 0 && round < kMostRounds; ++round) {
    Candidate candidate;
    if (looking) {
      const u32 rank = rank_among(waiting & classmates, warp.lane());
      const u32 rolled = roll(roll(warp.id(), 0), round * kLists + size_class);
      const SlabRequest request{size_class, slots,  count_ones(waiting & classmates), rank,
                                scatter,    rolled, roll(rolled, rank / team_size)};
      candidate = choose_slab(layout, request, shard, shards);
    }
    const bool found = candidate.slab != kNoSlab;
    const u32 team = warp.lanes_with(found ? layout.address(candidate.slab) + size_class : u64{0});
    Tickets tickets;
    if (found && warp.lane() == lowest_one(team)) {
      tickets = draw_tickets(layout, candidate, size_class, slots, count_ones(team));
    }
    const u32 shared = warp.from_lane(lowest_one(team), tickets.first << 8 | tickets.count);
    tickets = {shared >> 8, shared % 256};
    if (const u32 rank = rank_among(team, warp.lane()); rank < tickets.count) {
      seat = {candidate.slab, tickets.first + rank};
      looking = false;
    } else if (candidate.list != kNoList) {
      team_size = tickets.count != 0 ? tickets.count : divide_up(team_size, 2);
      scatter = smaller(2 * scatter, kWidestScatter);
      misses = 0;
    } else if (looking) {
      looking = misses < kPatience;
      if (looking) pause_briefly(misses++);
    }
    waiting = warp.ballot(looking);
  }
  return seat;
}

constexpr u32 kNoSlot = ~0U;

// The bits of a word of `live` that stand for slots.
GPUHEAP_INLINE u64 slots_in_word(u32 word, u32 slots) {
  return low_bits(slots - smaller(slots, word * 64));
}

// A lane first tries the slot with its ticket's number, without loading the word. That slot is
// vacant if the slab has had no free.
template <class Lanes>
GPUHEAP_INLINE u32 take_slot(Layout layout, const Lanes& warp, Seat seat, u32 slots) {
  bool looking = seat.slab != kNoSlab;
  u64* live = layout.record(looking ? seat.slab : 0).live;
  u32 word = seat.ticket / 64;
  u64 vacant = slots_in_word(word, slots);
  u32 slot = kNoSlot;
  u32 probes = 0;
  while (warp.ballot(looking) != 0) {
    // A team shares out the vacant bits as its first lane sees them, from that lane's ticket on.
    const u32 team = warp.lanes_with(looking ? reinterpret_cast<u64>(live + word) : u64{0});
    const u32 start = warp.from_lane(lowest_one(team), seat.ticket);
    const u64 offered = rotate_down(warp.from_lane(lowest_one(team), vacant), start);
    const u32 rank = rank_among(team, warp.lane());
    const bool bids = looking && rank < count_ones(offered);
    const u32 place = nth_one(offered, rank);
    const u32 last = highest_one((warp.ballot(bids) & team) | 1U << warp.lane());
    u64 before = 0;
    if (bids && warp.lane() == last) {
      before = fetch_or(live[word], rotate_down(offered & low_bits(place + 1), 0 - start));
    }
    before = warp.from_lane(last, before);
    if (bids && (before & bit((start + place) % 64)) == 0) {
      slot = word * 64 + (start + place) % 64;
      looking = false;
    }
    if (!looking) continue;

    // An odd stride visits every word, and warps with different strides do not follow each other.
    const u32 stride = roll(warp.id(), 0) >> 16 | 1;
    const u32 wrap = (2U << highest_one((slots - 1) / 64 | 1)) - 1;
    for (word += stride * (rank / count_ones(offered)); looking; word += stride) {
      word &= wrap;
      vacant = slots_in_word(word, slots);
      if (vacant != 0) vacant &= ~load(live[word]);
      looking = ++probes < kMostRounds;
      if (vacant != 0) break;
    }
  }
  return slot;
}

template <class Lanes>
GPUHEAP_INLINE u64 allocate_slot(Layout layout, u32 nbytes) {
  const Lanes warp;
  const u32 size_class = class_of_size(nbytes);
  const Shape shape = shape_of(size_class);
  const Seat seat = find_seat(layout, warp, size_class, shape.slots);
  const u32 slot = take_slot(layout, warp, seat, shape.slots);
  warp.synchronize();  // This passes on to all lanes the writes that one lane has acquired.
  if (slot == kNoSlot) {
    if (seat.slab != kNoSlab) give_back(layout, seat.slab, 1);
    return 0;
  }
  if (size_class != kExactly16) {
    u8* slack = layout.slack(seat.slab, shape, slot);
    slack[0] = static_cast<u8>(shape.slot_bytes - nbytes);
    if (size_class > kLastStepped) slack[1] = static_cast<u8>((shape.slot_bytes - nbytes) >> 8);
  }
  return layout.address(seat.slab) + slot * shape.slot_bytes;
}

}  // namespace gpuheap::device
