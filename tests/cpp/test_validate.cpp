// The other tests trust `validate`, so here it must catch damage to each kind of record.

#include "support.hpp"

namespace gpuheap::testing {
namespace {

// A sound heap with one of everything.
struct Records {
  Records() {
    std::array<Block*, 4> blocks{};
    for (Block*& block : blocks) block = allocator.allocate({4 * MiB});
    allocator.free(*blocks[0], false);
    allocator.free(*blocks[2], false);
    plain = blocks[1];
    other = blocks[3];
    stitched = allocator.allocate({8 * MiB});
    tiny = allocator.allocate({100});
    parked = allocator.allocate({100 * KiB});
    Allocator::used_on(*parked,
                       *allocator.timeline.target({driver.streams().create_stream()}).lane);
    allocator.free(*parked, false);
    hole = plain->lane->free.in(Arena::Small).begin()->second;
    REQUIRE(stitched->place.view != nullptr);
    REQUIRE_NOTHROW(validate(allocator));
  }

  HostDriver& driver = new_device();
  Allocator allocator{driver, /*heap_id=*/1, 32 * MiB, /*stitching=*/true, /*shared=*/false};
  Block* plain;
  Block* other;
  Block* stitched;
  Block* tiny;
  Block* parked;
  Extent* hole;
};

struct Damage {
  const char* invariant;
  void (*inflict)(Records&);
};

const Damage kDamages[] = {
    {"extents tile their range", [](Records& r) { r.plain->place.pieces->span.end -= 512; }},
    {"exactly the extents that are not vacant have pages",
     [](Records& r) { r.allocator.pages.release(r.plain->place.pieces->span); }},
    {"unused extents are indexed by size",
     [](Records& r) { r.hole->lane->free.in(Arena::Small).clear(); }},
    {"the indexes hold nothing but unused extents",
     [](Records& r) { r.hole->lane->free.in(Arena::Large)[{1, 1}] = r.plain->place.pieces; }},
    {"a lane knows its latest free", [](Records& r) { r.hole->epoch = kForever; }},
    {"the device's lane has only clean memory",
     [](Records& r) {
       r.allocator.extents.hand_over(*r.hole, r.allocator.timeline.device_lane(), 1);
     }},
    {"a block is found by its address", [](Records& r) { r.plain->place.address += 256; }},
    {"a block holds what was asked for", [](Records& r) { ++r.plain->requested; }},
    {"a lane knows its recent block", [](Records& r) { r.plain->lane->recent = r.plain; }},
    {"a block's pieces add up to its size",
     [](Records& r) { r.stitched->place.pieces->next_piece = nullptr; }},
    {"no two blocks share an extent",
     [](Records& r) { r.plain->place.pieces->next_piece = r.plain->place.pieces; }},
    {"a block without a view is one extent, at its home address",
     [](Records& r) { std::swap(r.plain->place.pieces, r.other->place.pieces); }},
    {"every used extent belongs to a block or a slab",
     [](Records& r) { r.allocator.extents.take(*r.hole, r.hole->span); }},
    {"a tiny block is a slot of its slab", [](Records& r) { r.tiny->size *= 2; }},
    {"a slab's free slots are those without a block",
     [](Records& r) { r.tiny->place.slab->free_slots |= 1U; }},
    {"a view shows exactly its block's pieces",
     [](Records& r) { r.stitched->place.view->span.begin += kGranule; }},
    {"a view is idle or belongs to one block",
     [](Records& r) { r.allocator.views.acquire({r.plain->place.pieces->span}); }},
    {"a lane counts what refers to it", [](Records& r) { --r.plain->lane->references; }},
    {"a parked block stands in the queue of every lane", [](Records& r) { ++r.parked->waits; }},
    {"held bytes are the sum of all pages and segments",
     [](Records& r) { r.allocator.ledger.took({0, kGranule}, Arena::Large); }},
    {"live bytes and blocks are the sum of all live blocks",
     [](Records& r) { --r.plain->requested; }},
};

TEST_CASE("validate names the invariant that damaged records break") {
  for (const Damage& damage : kDamages) {
    Records records;
    damage.inflict(records);
    CHECK_THROWS_WITH_AS(validate(records.allocator), doctest::Contains(damage.invariant), Error);
  }
}

}  // namespace
}  // namespace gpuheap::testing
