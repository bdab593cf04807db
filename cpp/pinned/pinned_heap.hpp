#pragma once

#include <deque>
#include <mutex>

#include "base/spin_lock.hpp"
#include "driver/choice.hpp"
#include "heap/location.hpp"
#include "pages/ledger.hpp"
#include "pinned/pieces.hpp"

namespace gpuheap {

// Copies of pageable memory pass through pinned chunks of up to this size, and this much in all.
inline constexpr std::size_t kLargestChunk = 8 * MiB;
inline constexpr std::size_t kMostStaging = 256 * MiB;

// Pinned host memory for all the devices of a driver, and for any number of threads.
//
// The host writes to a block the moment it has it, so there is no stream order here: a freed block
// is reused only once the fences of its transfers have passed.
class PinnedHeap {
 public:
  struct Options {
    std::size_t limit;
    std::size_t largest_small;  // See `Shelf`.
    std::size_t smallest_segment;
    bool observed;  // Whether subscribers hear of its blocks.
  };

  PinnedHeap(DriverKind kind, const Options& options) : kind_(kind), options_(options) {}

  // Neither waits for a stream. Blocks are aligned to 512 bytes, and from 4 KiB up to a page of the
  // host's, as direct reads from a disk need. Zero bytes give address zero. `try_allocate` also
  // gives zero where `allocate` would throw `OutOfMemory`. New memory is pinned through `device`,
  // else through the calling thread's current one.
  Address allocate(std::size_t nbytes, Driver* device = nullptr);
  Address try_allocate(std::size_t nbytes, Driver* device = nullptr,
                       Library library = Library::Buffers);
  // False if the address is no live block. A host function may call it.
  bool free(Address address) noexcept;

  // The block that holds `address`, if one does, is not reused until `fence` has passed.
  void keep_until(Address address, std::shared_ptr<Fence> fence);
  void keep_for(Address address, Driver& device, StreamHandle stream);  // See `fence_or_graph`.

  // The same for a default stream, which can be named at any time: the fence waits for the free.
  void keep_for_default_stream(Address address, Driver& device);

  Location locate(Address address);
  // Gives back the segments that hold no block, for which CUDA waits for the whole device. While a
  // graph lives, a library's segments go only when that library is the caller.
  void trim(Library caller = Library::Buffers);
  Stats stats();
  void count_outside(std::size_t nbytes, bool allocated);  // What a program has pinned itself.

  [[nodiscard]] DriverKind driver_kind() const { return kind_; }

  // The lock is held across a fork, and the child starts empty.
  void prepare_fork() { lock_.lock(); }
  void finish_fork(bool in_child);

 private:
  using Lock = std::unique_lock<HeapLock>;
  enum class Search : std::uint8_t { Oldest, All };

  struct State {
    Pieces pieces;
    Piece* recent = nullptr;
    std::deque<Piece*> waiting;  // Freed while transfers used them, oldest first.
    std::map<Address, Driver*> pinned_through;
    std::size_t promised = 0;  // To threads that are pinning outside the lock.
    Stats stats;
  };

  Piece* find_piece(Lock& lock, std::size_t size, Shelf shelf, Driver* device);
  [[nodiscard]] Shelf shelf_for(std::size_t size, Library library) const;
  void collect(Search search);
  bool grow_for(Lock& lock, std::size_t size, Shelf shelf, Driver& device);
  bool grow(Lock& lock, std::size_t size, Shelf shelf, Driver& device);
  void release_idle_segments(Lock& lock, Shelf shelf, bool unless_graphs = false);

  DriverKind kind_;
  Options options_;
  HeapLock lock_;
  State* state_ = new State;  // Never deleted: a child could not destroy its parent's fences.
  unsigned forks_ = 0;
};

// Passes when the work that the stream has now is done or, in a capture, when the graph is gone.
std::shared_ptr<Fence> fence_or_graph(Driver& device, StreamHandle stream);

}  // namespace gpuheap
