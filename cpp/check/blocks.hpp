#pragma once

#include <bitset>
#include <deque>
#include <unordered_map>

#include "base/address_map.hpp"
#include "check/order.hpp"
#include "heap/heap.hpp"

namespace gpuheap::check {

// One kind of work from one place in the program, however often it is done.
struct Deed {
  Work::Kind kind = Work::Kind::Unknown;
  const std::string* name = nullptr;
  StackId stack = kNoStack;

  bool operator==(const Deed&) const = default;
};

using DeedId = std::uint32_t;
inline constexpr DeedId kNoDeed = 0;

class Deeds {
 public:
  DeedId id_of(const Deed& deed) {
    if (deed.stack >= latest_by_stack_.size()) latest_by_stack_.resize(deed.stack + 1);
    auto& [latest, id] = latest_by_stack_[deed.stack];
    if (id != kNoDeed && latest == deed) return id;
    const auto [entry, added] = ids_.try_emplace(deed, all_.size() + 1);
    if (added) all_.push_back(deed);
    latest = deed;
    return id = entry->second;
  }
  void expect(StackId stack) const {
    if (stack < latest_by_stack_.size()) __builtin_prefetch(&latest_by_stack_[stack]);
  }
  const Deed& operator[](DeedId id) const { return all_.at(id - 1); }

 private:
  struct Hash {
    std::size_t operator()(const Deed& deed) const noexcept {
      return address_of(deed.name) ^ (std::size_t{deed.stack} << 32);
    }
  };

  std::unordered_map<Deed, DeedId, Hash> ids_;
  std::vector<Deed> all_;
  // A line mostly does the same each time, and lines that follow each other are neighbours here.
  std::vector<std::pair<Deed, DeedId>> latest_by_stack_;
};

struct Use {
  Moment moment;
  DeedId deed = kNoDeed;
  bool sure = false;  // The pointer cannot have been a stale one.
};

using Round = std::uint64_t;

// What the checker knows of a block.
struct Checked {
  enum class Stage : std::uint8_t {
    Live,
    Freed,
    Poisoned,  // Or will be, by a sweep that is queued.
    Gone,      // The heap has it back, or `Spares` has it.
    Captured,  // The heap has it back, and keeps it for a graph.
  };

  Heap* heap = nullptr;  // Null once that has closed.
  Layout layout;
  std::uint64_t serial = 0;
  Library library = Library::Buffers;
  StackId allocated_at = kNoStack;
  StackId freed_at = kNoStack;
  Stage stage = Stage::Live;

  TrackId own = kNoTrack;       // None if its free waits for every stream.
  bool seen_throughout = true;  // No time of its life went unwatched.
  std::vector<TrackId> declared;
  std::vector<Use> uses;  // The latest on each track.
  std::vector<DeedId> given_to;
  std::vector<DeedId> given_to_after_free;
  bool named = false;  // By any work at all.
  Span written;        // From the first byte that a copy or a fill has written to the last.

  // Kept by `Quarantine`.
  Clock last_work;  // That it may have had by its free.
  Round users_round = 0;
  Round stream_round = 0;  // Covers its users, and its sweeps on the program's streams.
  Round aside_round = 0;
  TrackId swept_on = kNoTrack;
  bool swept_on_several = false;
  bool guard_opened = false;

  void begin_next_life();  // Under the same layout.

  [[nodiscard]] Driver& driver() const { return heap->driver(); }
  [[nodiscard]] bool quarantined() const {
    return stage == Stage::Freed || stage == Stage::Poisoned;
  }
  // All of its bytes and nothing, or only its two ends.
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
  void give_back(const CheckedPtr& gone, Release how);  // To its heap. It stays known a while.
  void forget(const Heap& heap);

  // The block whose room has the address, or null.
  CheckedPtr around(Address address);
  // The same, but a block that is gone is given without asking `has_new_owner`, which is slow.
  const CheckedPtr* last_around(Address address);
  static bool has_new_owner(const Checked& block, Address address);
  // The block whose guard has it.
  CheckedPtr guarded_by(Address address);

  template <class Visit>
  void for_each(Visit visit) {
    for (const auto& [room, block] : by_room_) visit(*block);
  }

 private:
  using Rooms = std::map<Address, CheckedPtr>;

  Rooms::iterator make_way(Span reused);  // Returns the block that follows.
  void erase(Rooms::iterator block);

  // A launch has dozens of words that point into the host's stack and heap. They end here.
  static constexpr std::size_t kDistrict = 64 * MiB;
  std::bitset<32768> has_had_blocks_;  // By district, wrapping around.
  Rooms by_room_;
  // Most pointers are to a block's start, and each level of the tree is a miss of the cache.
  AddressMap<const CheckedPtr> by_start_;
  std::deque<std::weak_ptr<Checked>> gone_;
};

// Its first and last `each` bytes, or all of it and nothing if they would meet.
std::array<Span, 2> ends_of(Span span, std::size_t each);
// Empty for a block that has no guards.
Span guarded_pages(const Layout& layout);

}  // namespace gpuheap::check
