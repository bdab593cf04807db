#pragma once

// The heap's metadata, all of it on the host. These records point at each other, so they stand
// together; each has one class that maintains it.

#include <array>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "base/library.hpp"
#include "driver/known_captures.hpp"

namespace gpuheap {

inline constexpr std::size_t kMinAlignment = 256;
inline constexpr std::size_t kLargestTiny = 4 * KiB;   // Up to here, blocks are slots of slabs.
inline constexpr std::size_t kLargestSmall = 1 * MiB;  // Up to here, they keep to their own arena.

// The heap's clock. A free is stamped with the current epoch, and each fence ends one: when the
// fence of epoch N has passed, its stream is done with everything that was freed up to N.
using Epoch = std::uint64_t;
inline constexpr Epoch kClean = 0;  // No queued work can touch memory with this stamp.
inline constexpr Epoch kForever = ~Epoch{0};

enum class Arena : std::uint8_t { Small, Large };
inline constexpr std::array kArenas{Arena::Small, Arena::Large};

template <class Value>
struct PerArena : std::array<Value, kArenas.size()> {
  Value& in(Arena arena) { return (*this)[static_cast<std::size_t>(arena)]; }
  [[nodiscard]] const Value& in(Arena arena) const {
    return (*this)[static_cast<std::size_t>(arena)];
  }
};

struct Region {
  Span span;
  Arena arena;
};

struct Block;
struct Extent;
struct Lane;

// By size, then address: best fit, and the same choice on every turn of a loop.
using SizeIndex = std::map<std::pair<std::size_t, Address>, Extent*>;

// A stretch of home addresses. See `Extents`.
struct Extent {
  enum class State : std::uint8_t {
    Edge,    // Empty; stands before the first extent of a range.
    Vacant,  // Reserved, with no pages.
    Free,
    Used,
  };

  Span span;
  State state = State::Edge;
  Arena arena = Arena::Small;
  Extent* before = nullptr;
  Extent* after = nullptr;
  SizeIndex::iterator indexed;   // Vacant, Free.
  Lane* lane = nullptr;          // Free: whose work may still touch it,
  Epoch epoch = kClean;          // and up to when.
  Extent* next_piece = nullptr;  // Used: the next piece of a stitched block.
};

// Pages from several places, mapped a second time side by side. See `Views`.
struct View {
  Span span;
  const std::vector<Span>* homes = nullptr;  // Its key in the cache.
  std::size_t pages = 0;
  Lane* lane = nullptr;  // While no block uses it: whose work still may,
  Epoch epoch = kClean;  // and up to when.
  std::list<View*>::iterator idle_place;
};

// Equal slots for tiny blocks of one lane. See `Slabs`.
struct Slab {
  Extent* extent = nullptr;
  std::uint32_t free_slots = 0;  // A bit a slot.
  Epoch epoch = kClean;          // Of the latest free.
  std::list<Slab*>::iterator open_place;
};

// Where a block's bytes are: a slot of a slab, one extent, or several extents behind a view.
struct Place {
  Address address = 0;
  Slab* slab = nullptr;
  Extent* pieces = nullptr;
  View* view = nullptr;

  explicit operator bool() const { return address != 0; }
};

struct Block {
  enum class State : std::uint8_t {
    Live,
    Recent,       // Freed, and kept whole in case its lane asks for the same size next.
    Parked,       // Freed, and waiting for the other lanes that used it.
    Named,        // Freed, and kept whole because a live graph may name it.
    Lent,         // Live, under a loan. Its own lane is the first that it is used on.
    Quarantined,  // Freed, and still under a loan.
  };

  Place place;
  std::size_t size = 0;
  std::size_t requested = 0;
  Lane* lane = nullptr;
  Epoch freed_at = kClean;
  Era born = 0;  // When its place was chosen. It stays if the block is handed out again whole.
  State state = State::Live;
  Library library = Library::Buffers;
  bool leaving = false;  // Still live, while subscribers hear of its free.
  std::uint32_t waits = 0;
  std::vector<Lane*> used_on;

  [[nodiscard]] bool live() const { return state == State::Live || state == State::Lent; }
};

// What the heap may assume about a stream, which decides how it learns of the stream's progress.
enum class StreamKind : std::uint8_t {
  Borrowed,  // Valid only during the call that names it. Fences over the device stand in for it.
  Lasting,   // Valid until the heap is told to forget it.
  Device,    // No stream: every stream of the device.
  Graph,     // No stream: every launch of a captured graph.
  Contexts,  // No stream: the separate contexts under which blocks were freed.
};

// A queue of work as the heap sees it, and the free memory that is ordered on it. A stream has one
// lane for each library that `caches_by_stream`, and one for everybody else.
struct Lane {
  struct PendingFence {
    Epoch epoch;
    std::unique_ptr<Fence> fence;
  };
  struct ParkedBlock {
    Epoch epoch;
    Block* block;
  };

  Block* recent = nullptr;
  Epoch last_free = kClean;
  StreamKind kind = StreamKind::Borrowed;
  Library owner = Library::Buffers;
  StreamHandle stream = kDefaultStream;
  Driver* driver = nullptr;
  std::size_t references = 0;  // From blocks and idle views.

  // Kept by `Timeline`.
  Lane* device = nullptr;  // The lane that covers this one's whole device.
  Epoch passed = kClean;
  std::deque<PendingFence> fences;
  std::shared_ptr<CaptureWatch> graph;

  PerArena<SizeIndex> free;
  std::size_t free_bytes = 0;
  std::array<std::list<Slab*>, kLargestTiny / kMinAlignment> open_slabs;
  std::deque<ParkedBlock> parked;  // Blocks of any lane that wait for this one, oldest first.
  std::size_t parked_bytes = 0;
  std::size_t named_bytes = 0;
  // While graphs may name some of its free memory, none of it leaves the lane or is unmapped. After
  // that, the device must first pass this epoch.
  std::optional<Lifetime> named_by_graphs;
  Epoch closed_until = kClean;

  [[nodiscard]] std::size_t idle_bytes() const {
    return free_bytes + parked_bytes + named_bytes + (recent != nullptr ? recent->size : 0);
  }
  // Whether its stream can be named at any time, and so be fenced.
  [[nodiscard]] bool lasts() const { return kind == StreamKind::Lasting; }
};

}  // namespace gpuheap
