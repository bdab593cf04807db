#include "heap/allocator.hpp"

#include "base/error.hpp"

namespace gpuheap {

Allocator::Allocator(Driver& device, std::uint32_t heap_id, std::size_t limit, bool stitching,
                     bool shared)
    : driver(device),
      ledger(device, heap_id, limit, shared),
      timeline(device),
      pages(device, ledger, leftovers),
      views(device, pages, timeline, ledger, leftovers),
      backing(device, extents, pages, views, ledger, leftovers, stitching),
      placement(extents, backing, pages, views, timeline),
      slabs(placement),
      named(device, timeline, [this](Block& block) {
        block.lane->kind == StreamKind::Device ? park(block) : destroy_block(block);
      }) {}

// A graph may be launched on any stream, so a block of its capture comes from memory that is safe
// on all of them, and goes back there.
Block* Allocator::create_block(const Request& request, Lane& lane, std::size_t size, Lane* graph) {
  Lane& home = graph != nullptr ? timeline.device_lane() : lane;
  const Era era = driver.captures().era();
  if (home.recent != nullptr) retire(*home.recent);
  fence_in_batches();

  // Catching up retires the lanes that nothing refers to.
  const std::array in_use{&lane, graph != nullptr ? graph : &lane};
  for (Lane* used : in_use) ++used->references;
  const Rollback let_go([&] {
    for (Lane* used : in_use) --used->references;
  });
  tidy(home);
  const std::size_t alignment = std::max(request.alignment, kMinAlignment);
  const Place place = find_place({home, size, alignment, whole_ceiling(request),
                                  request.effort != Effort::Reuse, request.may_stitch});
  if (!place) return nullptr;

  Block& block = records_.create();
  block.place = place;
  block.size = size;
  block.born = era;
  block.lane = &home;
  ++home.references;
  blocks.insert(place.address, block);
  if (in_address_order_) in_address_order_->emplace(place.address, &block);
  if (home.kind == StreamKind::Device) {
    for (Lane* used : in_use) used_on(block, *used);
  }
  return &block;
}

Place Allocator::find_place(const Placement::Wish& wish) {
  const auto take = [&](Source source) {
    return wish.size <= kLargestTiny ? slabs.take(wish, source) : placement.take(wish, source);
  };
  driver_refusal.clear();
  try {
    if (const Place place = take(Source::Own)) return place;
    catch_up(&wish.lane, Timeline::Reach::InsteadOfGrowth);
    if (const Place place = take(Source::Passed)) return place;
    if (wish.may_grow && named.open_best_fit(wish.lane, wish.size)) {
      if (const Place place = take(Source::Passed)) return place;
    }
    return take(Source::Growth);
  } catch (const OutOfMemory& refusal) {
    // Addresses and page tables can run out too, and the same reliefs apply.
    driver_refusal = refusal.what();
    return {};
  }
}

void Allocator::retire(Block& block) {
  if (!named.keep(block)) destroy_block(block);
}

void Allocator::destroy_block(Block& block) {
  Lane& lane = *block.lane;
  // The device's lane has no work of its own: its blocks have waited for all that used them.
  const Epoch epoch = lane.kind == StreamKind::Device ? kClean : block.freed_at;
  if (block.place.slab != nullptr) {
    slabs.give_back(block.place, lane, epoch);
  } else {
    placement.give_back(block.place, lane, epoch);
  }
  unfenced_bytes_ += block.size;
  if (lane.recent == &block) lane.recent = nullptr;
  --lane.references;
  blocks.erase(block.place.address);
  if (in_address_order_) in_address_order_->erase(block.place.address);
  records_.destroy(block);
}

const Block* Allocator::find_at_or_before(Address address) {
  if (const Block* block = blocks.find(address)) return block;
  if (!in_address_order_) {
    std::map<Address, Block*> ordered;
    blocks.for_each([&](Block& block) { ordered.emplace(block.place.address, &block); });
    in_address_order_ = std::move(ordered);
  }
  const auto after = in_address_order_->upper_bound(address);
  return after == in_address_order_->begin() ? nullptr : std::prev(after)->second;
}

void Allocator::used_on(Block& block, Lane& lane) {
  if (&lane == block.lane && lane.kind != StreamKind::Device) return;
  if (std::ranges::find(block.used_on, &lane) != block.used_on.end()) return;
  block.used_on.push_back(&lane);
  ++lane.references;
}

void Allocator::join_open_captures(Block& block, bool stream_exists) noexcept {
  for (std::size_t i = block.used_on.size(); i-- > 0;) {
    join_open_capture(block, *block.used_on[i], false);
  }
  join_open_capture(block, *block.lane, stream_exists);
}

void Allocator::park(Block& block) {
  // A block of the device's lane comes back as clean, and so skips the wait for the whole device
  // that a library's own lane would impose.
  if (block.lane->kind == StreamKind::Device && caches_by_stream(block.library)) {
    used_on(block, *block.lane);
  }
  block.state = Block::State::Parked;
  block.waits = block.used_on.size();
  ++parks_since_catching_up_;
  for (Lane* lane : block.used_on) {
    lane->parked.push_back({block.freed_at, &block});
    lane->parked_bytes += block.size;
  }
}

// A fence recorded only when another stream wants memory would stand behind all the work queued
// since the free. One now and then has usually passed by the time it is needed.
void Allocator::fence_in_batches() {
  constexpr std::size_t kSmallestBatch = 64 * MiB;
  constexpr std::size_t kBatchesPerHeap = 16;
  if (unfenced_bytes_ < std::max(kSmallestBatch, ledger.stats().held_bytes / kBatchesPerHeap))
    return;
  unfenced_bytes_ = 0;
  if (timeline.several_streams()) timeline.poll(nullptr, Timeline::Reach::Streams);
}

bool Allocator::sweep_due() const {
  constexpr std::size_t kLanesBetweenSweeps = 16;
  return timeline.lanes().size() >= lanes_before_sweep_ + kLanesBetweenSweeps;
}

void Allocator::tidy(const Lane& taker) {
  constexpr std::size_t kMostParks = 1024;
  if (parks_since_catching_up_ >= kMostParks || sweep_due()) {
    catch_up(&taker, Timeline::Reach::InsteadOfGrowth);
  }
}

void Allocator::catch_up(const Lane* taker, Timeline::Reach reach) {
  parks_since_catching_up_ = 0;
  for (Lane* lane : timeline.lanes()) {
    if (lane->recent != nullptr) retire(*lane->recent);
  }
  named.let_go_for_dead_graphs();
  // A block that comes back to another lane is a new reason to ask how far that lane is.
  for (bool ask = true; ask;) {
    ask = false;
    timeline.poll(taker, reach);
    for (Lane* lane : timeline.lanes()) {
      while (!lane->parked.empty() && lane->parked.front().epoch <= Timeline::done(*lane)) {
        Block& block = *lane->parked.front().block;
        lane->parked.pop_front();
        lane->parked_bytes -= block.size;
        --lane->references;
        if (--block.waits > 0) continue;
        ask = ask || (block.lane != taker && block.lane->kind != StreamKind::Device);
        retire(block);
      }
    }
  }
  if (!sweep_due()) return;
  views.settle();
  timeline.retire_lanes([&](Lane& lane) { settle(lane); });
  lanes_before_sweep_ = timeline.lanes().size();
}

std::size_t Allocator::idle_bytes_of(Library library) const {
  std::size_t sum = 0;
  for (const Lane* lane : timeline.lanes()) {
    if (lane->owner == library) sum += lane->idle_bytes();
  }
  return sum;
}

std::size_t Allocator::held_for_others(Library library) const {
  std::size_t sum = ledger.stats().live_bytes - ledger.stats().of(library).live_bytes;
  for (const Lane* lane : timeline.lanes()) {
    if (lane->owner == library) continue;
    // What the device's lane has free is within anybody's reach.
    sum += lane->idle_bytes() - (lane->kind == StreamKind::Device ? lane->free_bytes : 0);
  }
  return sum;
}

void Allocator::settle() {
  for (Lane* lane : timeline.lanes()) {
    if (lane != &timeline.device_lane()) settle(*lane);
  }
}

void Allocator::settle(Lane& lane) {
  const Epoch horizon = Timeline::horizon(lane);
  for (SizeIndex& index : lane.free) {
    for (auto next = index.begin(); next != index.end();) {
      Extent& extent = *(next++)->second;
      if (extent.epoch <= horizon) extents.hand_over(extent, timeline.device_lane(), kClean);
    }
  }
}

}  // namespace gpuheap
