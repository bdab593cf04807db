#pragma once

#include <set>

#include "base/address_map.hpp"
#include "base/calling_thread.hpp"
#include "base/error.hpp"
#include "heap/named_blocks.hpp"
#include "heap/slabs.hpp"

namespace gpuheap {

// The life of a block, and the parts that it passes through. Nothing here locks or waits: `Heap`
// does both.
class Allocator {
 public:
  Allocator(Driver& device, std::uint32_t heap_id, std::size_t limit, bool stitching, bool shared);

  // The fast path: the lane's last freed block, if it is what the request asks for.
  [[gnu::always_inline]] Block* reuse_recent(const Request& request, Timeline::Target target) {
    Block* block = target.lane->recent;
    if (block == nullptr || block->size != block_size(request.nbytes, request.alignment) ||
        target.graph != nullptr || (block->place.address & (request.alignment - 1)) != 0 ||
        !ledger.below_ceiling(request)) [[unlikely]] {
      return nullptr;
    }
    target.lane->recent = nullptr;
    return &hand_out(*block, request);
  }

  // Null if the request needs growth that the limit, the device or its effort rules out.
  Block* allocate(const Request& request) {
    const Timeline::Target target = timeline.target(request.stream, request.library);
    Block* recent = reuse_recent(request, target);
    return recent != nullptr ? recent : allocate_anew(request, target);
  }
  // The same once the fast path has missed.
  [[gnu::always_inline]] Block* allocate_anew(const Request& request, Timeline::Target target) {
    if (!ledger.below_ceiling(request)) return nullptr;
    Lane& lane = *target.lane;
    const std::size_t size = block_size(request.nbytes, request.alignment);
    const bool may_be_named = lane.named_bytes > 0 && target.graph == nullptr;
    Block* block = may_be_named ? named.take_same(lane, size, request.alignment) : nullptr;
    if (block == nullptr) block = create_block(request, lane, size, target.graph);
    return block != nullptr ? &hand_out(*block, request) : nullptr;
  }

  // Never fails. `stream_exists` vouches for a borrowed stream, so that its capture is seen.
  // If the block is parked afterwards, the caller does well to fence the lanes that it waits for.
  void free(Block& block, bool stream_exists) {
    Lane& lane = *block.lane;
    ledger.freed(block);
    if (!block.used_on.empty()) [[unlikely]] {
      join_open_captures(block, stream_exists);
    } else if (Timeline::may_be_captured(lane, stream_exists)) {
      join_open_capture(block, lane, stream_exists);
    }
    block.freed_at = timeline.now();
    if (!block.used_on.empty()) [[unlikely]] {
      return park(block);
    }
    if (lane.recent != nullptr) retire(*lane.recent);
    block.state = Block::State::Recent;
    lane.recent = &block;
  }

  [[nodiscard]] Block* find_live(Address address) const {
    Block* block = blocks.find(address);
    return block != nullptr && block->state == Block::State::Live ? block : nullptr;
  }

  // In any state.
  const Block* find_at_or_before(Address address);

  [[gnu::noinline]] static void used_on(Block& block, Lane& lane);

  // Returns to their lanes the freed blocks that need wait no longer.
  void catch_up(const Lane* taker, Timeline::Reach reach = Timeline::Reach::Device);
  // Does so if bookkeeping piles up in a heap that has room enough never to miss.
  void tidy(const Lane& taker);
  [[nodiscard]] std::size_t idle_bytes_of(Library library) const;
  [[nodiscard]] std::size_t held_for_others(Library library) const;
  [[nodiscard]] std::size_t whole_ceiling(const Request& request) const {
    return request.ceiling < kUnlimited ? request.ceiling + held_for_others(request.library)
                                        : kUnlimited;
  }

  // Moves all that no work can touch to the device's lane, where it merges and can be released.
  void settle();

  Driver& driver;
  Ledger ledger;
  Leftovers leftovers;
  Timeline timeline;
  AddressMap<Block> blocks;
  Extents extents;
  PageTable pages;
  Views views;
  Backing backing;
  Placement placement;
  Slabs slabs;
  NamedBlocks named;
  std::set<Span> private_ranges;
  std::string driver_refusal;      // Why the latest search failed, if the driver ran short.
  std::size_t detached_bytes = 0;  // Segments that a thread is giving back outside the lock.

 private:
  friend class Loans;

  Block& hand_out(Block& block, const Request& request) {
    block.state = Block::State::Live;
    block.requested = request.nbytes;
    block.library = request.library;
    ledger.allocated(block);
    return block;
  }

  Block* create_block(const Request& request, Lane& lane, std::size_t size, Lane* graph);
  Place find_place(const Placement::Wish& wish);
  [[gnu::noinline]] void retire(Block& block);
  void destroy_block(Block& block);
  [[gnu::noinline]] void join_open_captures(Block& block, bool stream_exists) noexcept;
  void join_open_capture(Block& block, Lane& lane, bool exists) noexcept;
  [[gnu::noinline]] void park(Block& block);
  void fence_in_batches();
  [[nodiscard]] bool sweep_due() const;
  void settle(Lane& lane);

  ObjectPool<Block> records_;
  // Kept from the first time that an address inside a block is looked up. Most programs never do.
  std::optional<std::map<Address, Block*>> in_address_order_;
  std::size_t unfenced_bytes_ = 0;
  std::size_t parks_since_catching_up_ = 0;
  std::size_t lanes_before_sweep_ = 0;
};

// A capture that saw the block may replay it for as long as its graph lives. PyTorch's own captures
// are left out: it would reuse the block on its stream, and so may the heap. See `NamedBlocks`.
inline void Allocator::join_open_capture(Block& block, Lane& lane, bool exists) noexcept {
  if (HostFunction::running()) return;
  // A driver that cannot answer has lost its context, and the next allocation will say so.
  ignoring_errors([&] {
    if (block.library == Library::PyTorch && driver.captures().any_declared()) return;
    if (Lane* graph = timeline.capturing_graph(lane, exists)) used_on(block, *graph);
  });
}

}  // namespace gpuheap
