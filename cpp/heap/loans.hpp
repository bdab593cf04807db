#pragma once

#include "base/span_set.hpp"
#include "heap/guard_slots.hpp"

namespace gpuheap {

inline constexpr std::size_t kRedZone = 512;

enum class GuardMode : std::uint8_t {
  RedZones,
  GuardAfter,  // Red zones too, where the unmapped addresses leave room.
  GuardBefore,
  Outside,  // Memory that the inspector took from the driver itself.
};

enum class Release : std::uint8_t {
  InOrder,   // An ordinary free.
  Idle,      // No work can touch the room any more.
  Poisoned,  // And all of it is poisoned.
};

struct Layout {
  Span span;  // The program's bytes.
  Span room;  // Those and the red zones.
  GuardMode guard_mode = GuardMode::RedZones;
  std::size_t footprint = 0;
  bool poisoned = false;  // The whole room is, at the start of the loan.
};

// Blocks with room around them, which stay out of the heap after their free until an inspector is
// done with them. They come from memory that no work can touch, so it may write to them at once.
//
// Each loan rests on a `Block`, which counts in the statistics and knows the streams. Where the
// memory is elsewhere, that block is a token of the smallest size.
class Loans {
 public:
  explicit Loans(Allocator& allocator) : allocator_(allocator), slots_(allocator) {}

  // Empty if there is no room without a wait, or the request's stream is capturing a graph.
  std::optional<Layout> lend(const Request& request, GuardMode guard_mode, Address outside);
  // For a request of the same size, once no work can touch the freed block. False if it does not
  // suit the request, or the stream is capturing.
  bool renew(Address address, const Request& request);
  // The program's free. Returns whether an open capture may have seen the block.
  bool retire(Block& block, bool stream_exists) noexcept;
  void end(Address address, Release ending);

  struct Entry {
    Layout loan;
    Block* block;
    Span slot;
  };
  [[nodiscard]] const Entry* around(Address address) const;
  [[nodiscard]] Block* find_live(Address address) const;
  [[nodiscard]] const std::map<Address, Entry>& all() const { return loans_; }

  // Free memory may have been written to: a block that is no loan was handed out, for one.
  void forget_poison() { poisoned_.clear(); }
  void release_spares() { slots_.release_spares(0); }

 private:
  [[nodiscard]] std::vector<Span> homes_of(const Entry& entry) const;
  [[nodiscard]] bool shows_its_homes(const Entry& entry) const;
  void hand_out(Block& block, Lane& lane, const Request& request);
  bool take_poison(const Entry& entry);
  void drop_lanes(Block& block);
  void free_in_order(Block& block);

  Allocator& allocator_;
  GuardSlots slots_;
  std::map<Address, Entry> loans_;  // By the start of the room.
  AddressMap<Block> blocks_;        // By the start of the program's bytes, for each free.
  // Free memory that a loan has left poisoned. The next one need not write to it.
  SpanSet poisoned_;
  std::uint64_t shrinks_seen_ = 0;
};

inline StreamHandle stream_of(const Block& block) {
  return (block.state == Block::State::Lent ? block.used_on.front() : block.lane)->stream;
}

}  // namespace gpuheap
