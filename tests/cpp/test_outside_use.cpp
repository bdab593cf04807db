// Memory that a library took from the driver itself, such as the pools of PyTorch's graphs.

#include "support.hpp"

namespace gpuheap::testing {
namespace {

constexpr OutsideUse kUse{
    .live_bytes = 3 * MiB, .live_blocks = 2, .held_bytes = 10 * MiB, .allocations = 5};

TEST_CASE("outside use counts in the limit until it ends") {
  HostDriver& driver = new_device();
  const auto heap = create_heap(driver, {.limit = 16 * MiB, .stitch = either_stitch_mode()});
  heap->set_outside_use(kUse);
  CHECK_THROWS_WITH_AS(heap->allocate({(6 * MiB) + 1}), doctest::Contains("16.0 MiB limit"),
                       OutOfMemory);
  CHECK(heap->try_allocate({6 * MiB}) != 0);
  CHECK(heap->try_allocate({1}) == 0);

  heap->set_outside_use({.allocations = kUse.allocations});
  CHECK(heap->try_allocate({10 * MiB}) != 0);
  CHECK(taken_from(driver) == 16 * MiB);
}

TEST_CASE("outside use beyond the limit stops growth, but not reuse") {
  const auto heap = create_heap(new_device(), {.limit = 8 * MiB, .stitch = either_stitch_mode()});
  allocate_and_free(*heap, {4 * MiB});
  heap->set_outside_use(kUse);
  CHECK(heap->try_allocate({4 * MiB}) != 0);
  CHECK(heap->try_allocate({1}) == 0);
  heap->validate();
}

TEST_CASE("each report of outside use replaces the last in the statistics") {
  const auto heap = create_heap(new_device(), {.limit = 16 * MiB});
  heap->allocate({3 * MiB});
  heap->set_outside_use(kUse);
  heap->set_outside_use(
      {.live_bytes = MiB, .live_blocks = 1, .held_bytes = 2 * MiB, .allocations = 6});

  const Stats stats = heap->stats();
  CHECK(stats.live_bytes == 4 * MiB);
  CHECK(stats.peak_live_bytes == 6 * MiB);
  CHECK(stats.held_bytes == 6 * MiB);
  CHECK(stats.peak_held_bytes == 14 * MiB);
  CHECK(stats.live_blocks == 2);
  CHECK(stats.allocations == 7);
  CHECK(heap->idle_bytes() == MiB);
  heap->validate();
}

}  // namespace
}  // namespace gpuheap::testing
