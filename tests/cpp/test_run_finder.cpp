// The search for a large block's runs, in a heap of very many holes.

#include "pool/run_finder.hpp"
#include "support.hpp"

namespace gpuheap::testing {
namespace {

struct Holes {
  Holes(std::size_t count, std::size_t size) : limit((2 * count * size) + GiB) {
    std::vector<Block*> blocks(2 * count);
    for (Block*& block : blocks) block = heap.allocate({size});
    for (std::size_t i = 0; i < blocks.size(); i += 2) heap.pool.free(*blocks[i], false);
    heap.pool.catch_up(nullptr, Timeline::Reach::Device);
  }

  std::size_t extents_examined_for(std::size_t size) {
    std::size_t examined = 0;
    const auto count = [&](const Extent& /*extent*/) { return ++examined > 0; };
    RunFinder(heap.pool.caches().all(), &heap.pages.table(), size, true, count).likely_runs();
    return examined;
  }

  std::size_t limit;  // One this close makes the last pages 2 MiB.
  BarePool heap{new_device(), limit};
};

TEST_CASE("a search looks at as many holes among thousands as among hundreds") {
  std::size_t size = 0;
  SUBCASE("holes with no whole page") { size = MiB + (4 * KiB); }
  SUBCASE("holes of whole pages") { size = 2 * MiB; }
  const std::size_t among_few = Holes(400, size).extents_examined_for(4 * MiB);
  CHECK(Holes(4000, size).extents_examined_for(4 * MiB) <= among_few + 8);
}

TEST_CASE("a request may take more holes than a search has patience for") {
  Holes holes(400, 2 * MiB);
  const std::size_t held = holes.heap.ledger.stats().held_bytes;
  CHECK(holes.heap.allocate({700 * MiB}) != nullptr);
  CHECK(holes.heap.ledger.stats().held_bytes == held);
}

TEST_CASE("growth that is smaller than the useless holes is found") {
  Holes holes(600, MiB + (900 * KiB));
  const std::size_t held = holes.heap.ledger.stats().held_bytes;
  for (int i = 0; i < 100; ++i) REQUIRE(holes.heap.allocate({4 * MiB}) != nullptr);
  CHECK(holes.heap.ledger.stats().held_bytes <= held + (416 * MiB));
  holes.heap.validate();
}

}  // namespace
}  // namespace gpuheap::testing
