#pragma once

#include <algorithm>
#include <bitset>
#include <deque>

#include "base/address_map.hpp"
#include "check/call_sites.hpp"
#include "check/footprint.hpp"
#include "check/library_streams.hpp"
#include "check/padded_blocks.hpp"
#include "heap/inspecting.hpp"

namespace gpuheap::check {

bool contains(const auto& items, const auto& item) {
  return std::ranges::find(items, item) != items.end();
}
void add_once(auto& items, const auto& item) {
  if (!contains(items, item)) items.push_back(item);
}

// The first and the last `each` bytes. If they would meet, the whole span and an empty one.
inline std::array<Span, 2> ends_of(Span span, std::size_t each) {
  if (span.size() <= 2 * each) return {span};
  return {Span{span.begin, span.begin + each}, Span{span.end - each, span.end}};
}

// What is known of the bytes that a kernel touches through a pointer.
enum class Reach : std::uint8_t {
  Anywhere,   // It may add any offset.
  AtPointer,  // They begin with the first.
  Onwards,    // And they have no gaps.
};

struct Use {
  Moment moment;
  CallSiteId site = kNoCallSite;
  bool sure = false;     // The pointer cannot have been left over in an unused slot.
  bool touches = false;  // As `sure`, and also for an array that a host function keeps alive.
  bool is_copy = false;  // Or a fill.
  bool writes = false;   // Known only of a copy.
  bool is_past = false;  // No later work can race with it, though no event says so.
  Author author = Author::Program;
  Reach reach = Reach::Anywhere;
  std::optional<std::uint16_t> slot;  // Of the pointer among a launch's arguments.
  Address pointer = 0;
  Rows rows;  // All the bytes of a copy, or those that `reach` promises.
  FootprintPtr footprint;
  FootprintPtr precedent;  // Of the same launch in an earlier turn of its loop.
};

using Round = std::uint64_t;

// On a GPU, only this much of either end of a freed block is tested as a matter of course.
inline constexpr std::size_t kTestedEnd = 256 * KiB;

enum class Stage : std::uint8_t {
  Live,
  Freed,
  Poisoned,  // Or about to be, by a sweep that is queued.
  Gone,      // The heap has it back, or `Spares` has it.
  Captured,  // The heap has it back, and keeps it for a graph.
};

// What the checker knows of a block.
struct Checked {
  Heap* heap = nullptr;  // Null once the heap has closed.
  Layout layout;
  std::uint64_t serial = 0;
  Library library = Library::Buffers;
  StackId allocated_at = kNoStack;
  StackId freed_at = kNoStack;
  Stage stage = Stage::Live;

  TrackId own = kNoTrack;            // The block's stream. None if its free waits for every stream.
  bool seen_throughout = true;       // Calls were watched during the whole of its life.
  std::vector<TrackId> declared;     // The other streams that the program has said use it.
  std::vector<Use> uses;             // The latest few on each track, oldest first.
  std::vector<CallSiteId> given_to;  // The launches that had a pointer to it.
  std::vector<CallSiteId> given_to_after_free;
  bool named = false;            // Some work has referred to it, so it is not reported as unused.
  std::uint64_t used_until = 0;  // The serial of the newest block when work last referred to it.
  Span written;  // From the first byte that a copy or a fill has written to the last.

  // Kept by `Quarantine`.
  Clock last_work;         // The latest work that could have used the block when it was freed.
  Round users_round = 0;   // Covers all work that was queued before the free.
  Round stream_round = 0;  // Covers that work, and the block's sweeps on the program's streams.
  Round aside_round = 0;   // Covers its sweeps on the checker's own stream.
  TrackId swept_on = kNoTrack;
  bool swept_on_several = false;
  bool guard_opened = false;
  bool is_thinly_poisoned = false;  // See `Allocations::is_routine`.

  // Resets everything but the heap and the layout.
  void begin_next_life() {
    const auto emptied = [](auto& list) {  // The list keeps its capacity.
      list.clear();
      return std::move(list);
    };
    *this = {.heap = heap,
             .layout = layout,
             .uses = emptied(uses),
             .given_to = emptied(given_to),
             .last_work = emptied(last_work)};
  }

  [[nodiscard]] Driver& driver() const { return heap->driver(); }
  [[nodiscard]] bool quarantined() const {
    return stage == Stage::Freed || stage == Stage::Poisoned;
  }

  void prefetch_lists() const {
    __builtin_prefetch(uses.data());
    __builtin_prefetch(given_to.data());
    __builtin_prefetch(last_work.data());
  }

  // The whole block and an empty span, or only its two ends. On the host driver only touched pages
  // cost memory, and programs count on that for huge arrays.
  [[nodiscard]] std::array<Span, 2> parts_for_poison() const {
    if (is_thinly_poisoned) return ends_of(layout.span, kTestedEnd);
    return ends_of(layout.span, kind_of(driver()) == DriverKind::Host ? 128 * MiB : kUnlimited);
  }

  // Every later use of the block follows those so far.
  void put_uses_in_the_past() {
    for (Use& use : uses) use.is_past = true;
  }

  void add_use(Use use, const Order& order) {
    constexpr std::size_t kMostOfATrack = 8;
    // A use stays while it is being sampled, since work that runs beside it must find it.
    const auto can_go = [&](const Use& old) {
      return old.moment.track == use.moment.track &&
             (old.footprint == nullptr || old.footprint->stage != Footprint::Stage::Pending);
    };
    std::erase_if(uses, [&](const Use& old) {
      const bool is_same_launch = old.site == use.site && old.pointer == use.pointer;
      if (is_same_launch && (use.precedent == nullptr || use.precedent->is_unchanged())) {
        use.precedent = old.footprint != nullptr ? old.footprint : old.precedent;
      }
      const bool tells_no_more = is_same_launch && old.sure == use.sure &&
                                 old.writes == use.writes && old.rows.size() <= use.rows.size() &&
                                 (old.footprint == nullptr || old.footprint->windows.empty());
      return (tells_no_more && can_go(old)) || order.known_done(old.moment);
    });
    if (uses.size() >= kMostOfATrack &&
        std::cmp_greater_equal(std::ranges::count_if(uses, can_go), kMostOfATrack)) {
      // Leftover pointers must not push out the last use that is sure.
      auto oldest = std::ranges::find_if(uses, [&](auto& old) { return can_go(old) && !old.sure; });
      uses.erase(oldest != uses.end() ? oldest : std::ranges::find_if(uses, can_go));
    }
    uses.push_back(std::move(use));
  }

  [[nodiscard]] Span zone_before() const { return {layout.room.begin, layout.span.begin}; }
  [[nodiscard]] Span zone_after() const { return {layout.span.end, layout.room.end}; }
};

using CheckedPtr = std::shared_ptr<Checked>;

// The checked blocks by address, and the latest of those that are gone.
class Blocks {
 public:
  void add(const CheckedPtr& block) {
    const Layout& layout = block->layout;
    const auto added = by_room_.emplace_hint(make_way(layout.room), layout.room.begin, block);
    by_start_.insert(layout.span.begin, added->second);
    for (Address at = round_down(layout.room.begin, kDistrict); at < layout.room.end;
         at += kDistrict) {
      has_had_blocks_[at / kDistrict % has_had_blocks_.size()] = true;
    }
  }

  void displace(Span reused) { make_way(reused); }  // Forgets the blocks that were there before.

  void remove(const Checked& block) {
    const CheckedPtr* found = by_start_.find(block.layout.span.begin);
    if (found != nullptr && found->get() == &block) erase(by_room_.find(block.layout.room.begin));
  }

  // Returns the block to its heap. It stays known a while, so that stale pointers are recognised.
  void give_back(const CheckedPtr& gone, Release how) {
    constexpr std::size_t kMostRemembered = 4096;
    release_padded(*gone->heap, gone->layout.span.begin, how);
    gone_.emplace_back(gone);
    if (gone_.size() <= kMostRemembered) return;
    if (const CheckedPtr oldest = gone_.front().lock()) remove(*oldest);
    gone_.pop_front();
  }

  void forget(const Heap& heap) {
    std::erase_if(by_room_, [&](const auto& entry) {
      if (entry.second->heap != &heap) return false;
      by_start_.erase(entry.second->layout.span.begin);
      entry.second->heap = nullptr;
      entry.second->stage = Stage::Gone;
      return true;
    });
  }

  // The block whose room has the address, or null.
  CheckedPtr around(Address address) {
    const CheckedPtr* found = last_around(address);
    return found == nullptr || has_new_owner(**found, address) ? nullptr : *found;
  }

  // Like `around`, but skips the slow `has_new_owner` for a block that is gone.
  const CheckedPtr* last_around(Address address) {
    if (!has_had_blocks_[address / kDistrict % has_had_blocks_.size()]) return nullptr;
    if (const CheckedPtr* found = by_start_.find(address)) return found;
    const auto after = by_room_.upper_bound(address);
    if (after == by_room_.begin()) return nullptr;
    const CheckedPtr& block = std::prev(after)->second;
    return block->layout.room.contains(address) ? &block : nullptr;
  }

  // The addresses of a block that is gone may have an owner that the checker never heard of.
  static bool has_new_owner(const Checked& block, Address address) {
    return block.stage == Stage::Gone &&
           locate(*block.heap, address).kind != Location::Kind::Unused;
  }

  // The block whose guard has the address, or null.
  CheckedPtr guarded_by(Address address) {
    for (const auto& [room, block] : by_room_) {
      const Span slot = block->layout.slot;
      const bool has_guards = slot.size() > 0 && block->stage != Stage::Gone;
      if (has_guards && with_guards(slot).contains(address)) return block;
    }
    return nullptr;
  }

  void for_each(auto visit) {
    for (const auto& [room, block] : by_room_) visit(*block);
  }

 private:
  using Rooms = std::map<Address, CheckedPtr>;

  // Returns the block that follows.
  Rooms::iterator make_way(Span reused) {
    const auto next = by_room_.lower_bound(reused.end);
    while (next != by_room_.begin() && std::prev(next)->second->layout.room.overlaps(reused)) {
      erase(std::prev(next));
    }
    return next;
  }

  void erase(Rooms::iterator block) {
    by_start_.erase(block->second->layout.span.begin);
    by_room_.erase(block);
  }

  // A launch has dozens of words that point to host memory. This filter rejects them cheaply.
  static constexpr std::size_t kDistrict = 64 * MiB;
  std::bitset<32768> has_had_blocks_;  // By district, wrapping around.
  Rooms by_room_;
  // Most pointers are to a block's start, and each level of the tree is a miss of the cache.
  AddressMap<const CheckedPtr> by_start_;
  std::deque<std::weak_ptr<Checked>> gone_;
};

}  // namespace gpuheap::check
