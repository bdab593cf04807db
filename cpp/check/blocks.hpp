#pragma once

#include <algorithm>
#include <bitset>
#include <deque>

#include "base/address_map.hpp"
#include "check/call_sites.hpp"
#include "check/order.hpp"
#include "check/padded_blocks.hpp"

namespace gpuheap::check {

bool contains(const auto& items, const auto& item) {
  return std::ranges::find(items, item) != items.end();
}
void add_once(auto& items, const auto& item) {
  if (!contains(items, item)) items.push_back(item);
}

struct Use {
  Moment moment;
  CallSiteId site = kNoCallSite;
  bool sure = false;  // The pointer cannot have been left over in an unused slot.
};

using Round = std::uint64_t;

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

  TrackId own = kNoTrack;       // The block's stream. None if its free waits for every stream.
  bool seen_throughout = true;  // Calls were watched during the whole of its life.
  std::vector<TrackId>
      declared;           // The other streams that the program has said it uses the block on.
  std::vector<Use> uses;  // The latest on each track.
  std::vector<CallSiteId> given_to;  // The launches that had a pointer to it.
  std::vector<CallSiteId> given_to_after_free;
  bool named = false;  // Some work has referred to it, so it is not reported as unused.
  Span written;        // From the first byte that a copy or a fill has written to the last.

  // Kept by `Quarantine`.
  Clock last_work;         // The latest work that could have used the block when it was freed.
  Round users_round = 0;   // Covers all work that was queued before the free.
  Round stream_round = 0;  // Covers that work, and the block's sweeps on the program's streams.
  Round aside_round = 0;   // Covers its sweeps on the checker's own stream.
  TrackId swept_on = kNoTrack;
  bool swept_on_several = false;
  bool guard_opened = false;

  void begin_next_life();  // Resets everything but the heap and the layout.

  [[nodiscard]] Driver& driver() const { return heap->driver(); }
  [[nodiscard]] bool quarantined() const {
    return stage == Stage::Freed || stage == Stage::Poisoned;
  }
  // The whole block and an empty span, or the two ends of a huge block on the host.
  [[nodiscard]] std::array<Span, 2> parts_for_poison() const;
  [[nodiscard]] Span zone_before() const { return {layout.room.begin, layout.span.begin}; }
  [[nodiscard]] Span zone_after() const { return {layout.span.end, layout.room.end}; }
};

using CheckedPtr = std::shared_ptr<Checked>;

// The checked blocks by address, and the latest of those that are gone.
class Blocks {
 public:
  void add(const CheckedPtr& block);
  void displace(Span reused) { make_way(reused); }  // Forgets the blocks that were there before.
  void remove(const Checked& block);
  // Returns the block to its heap. It stays known a while, so that stale pointers are recognised.
  void give_back(const CheckedPtr& gone, Release how);
  void forget(const Heap& heap);

  // The block whose room has the address, or null.
  CheckedPtr around(Address address);
  // Like `around`, but skips the slow `has_new_owner` for a block that is gone.
  const CheckedPtr* last_around(Address address);
  static bool has_new_owner(const Checked& block, Address address);
  CheckedPtr guarded_by(Address address);  // The block whose guard has the address, or null.

  template <class Visit>
  void for_each(Visit visit) {
    for (const auto& [room, block] : by_room_) visit(*block);
  }

 private:
  using Rooms = std::map<Address, CheckedPtr>;

  Rooms::iterator make_way(Span reused);  // Returns the block that follows.
  void erase(Rooms::iterator block);

  // A launch has dozens of words that point to host memory. This filter rejects them cheaply.
  static constexpr std::size_t kDistrict = 64 * MiB;
  std::bitset<32768> has_had_blocks_;  // By district, wrapping around.
  Rooms by_room_;
  // Most pointers are to a block's start, and each level of the tree is a miss of the cache.
  AddressMap<const CheckedPtr> by_start_;
  std::deque<std::weak_ptr<Checked>> gone_;
};

// The first and the last `each` bytes. If they would meet, the whole span and an empty one.
std::array<Span, 2> ends_of(Span span, std::size_t each);
// Empty for a block that has no guards.
Span guarded_pages(const Layout& layout);

}  // namespace gpuheap::check
