#include <random>

#include "support.hpp"

namespace gpuheap::testing {
namespace {

// Regions add up to the held bytes, each block lies in one of them, and nothing overlaps.
void require_tiling(const Survey& survey, std::size_t held_bytes) {
  std::size_t total = 0;
  Address end = 0;
  for (const Region& region : survey.regions) {
    REQUIRE(region.span.begin >= end);
    end = region.span.end;
    total += region.span.size();
  }
  REQUIRE(total == held_bytes);

  end = 0;
  for (const Survey::Entry& block : survey.blocks) {
    REQUIRE(block.span.begin >= end);
    end = block.span.end;
    REQUIRE(block.span.size() >= block.requested);
    REQUIRE(std::ranges::any_of(survey.regions, [&](const Region& region) {
      return region.span.begin <= block.span.begin && block.span.end <= region.span.end;
    }));
  }
}

TEST_CASE("a survey counts every held byte once and lists exactly the live blocks") {
  const bool stitch = either_stitch_mode();
  const auto heap = create_heap(new_device(), {.limit = GiB, .stitch = stitch});
  std::mt19937_64 random(1);
  std::map<Address, std::size_t> live;
  for (int step = 1; step <= 600; ++step) {
    if (random() % 40 >= live.size()) {
      const std::size_t largest = std::array{kLargestTiny, kLargestSmall, 20 * MiB}[random() % 3];
      const std::size_t nbytes = 1 + (random() % largest);
      live[heap->allocate({nbytes})] = nbytes;
    } else {
      const auto doomed = std::next(live.begin(), static_cast<long>(random() % live.size()));
      heap->free(live.extract(doomed).key());
    }
    if (step % 100 == 0) heap->trim();

    const Survey survey = heap->survey();
    require_tiling(survey, heap->stats().held_bytes);
    std::map<Address, std::size_t> listed;
    for (const Survey::Entry& block : survey.blocks) listed[block.span.begin] = block.requested;
    REQUIRE(listed == live);
  }
  CHECK((heap->stats().stitched_allocations > 0) == stitch);
}

TEST_CASE("a survey shows a stitched block as a region of its own") {
  const auto heap = create_heap(new_device(), {.limit = 16 * MiB});
  leave_two_holes(*heap);
  const Address stitched = heap->allocate({8 * MiB});
  const Survey survey = heap->survey();
  require_tiling(survey, 16 * MiB);
  CHECK(survey.regions.size() == 3);
  CHECK(std::ranges::count(survey.regions, Span{stitched, stitched + (8 * MiB)}, &Region::span) ==
        1);
}

TEST_CASE("a survey shows a freed block for as long as it waits for another stream") {
  HostDriver& driver = new_device();
  const auto heap = create_heap(driver, {.limit = 16 * MiB});
  const OwnedStream stream(*heap);
  const Address address = heap->allocate({MiB, stream.ref()});
  heap->used_on(address, {});
  CHECK(heap->survey().blocks.at(0).live);

  Latch latch(driver, {});
  heap->free(address);
  const Survey::Entry waiting = heap->survey().blocks.at(0);
  CHECK(waiting.span.begin == address);
  CHECK(waiting.stream == stream.ref().handle);
  CHECK_FALSE(waiting.live);

  latch.release();
  heap->trim();
  CHECK(heap->survey().blocks.empty());
}

}  // namespace
}  // namespace gpuheap::testing
