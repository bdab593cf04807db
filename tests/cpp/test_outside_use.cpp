// Memory that a library took from the driver itself, such as the pools of PyTorch's graphs.

#include "support.hpp"

namespace gpuheap::testing {
namespace {

constexpr OutsideUse kUse{
    .live_bytes = 3 * MiB, .live_blocks = 2, .held_bytes = 10 * MiB, .allocations = 5};

TEST_CASE("outside use counts in the limit until it ends") {
  HostDriver& driver = new_device();
  const auto heap =
      runtime().create_heap(driver, {.limit = 16 * MiB, .stitch = either_stitch_mode()});
  set_outside_use(*heap, kUse);
  CHECK_THROWS_WITH_AS(heap->allocate({(6 * MiB) + 1}), doctest::Contains("16.0 MiB limit"),
                       OutOfMemory);
  CHECK(heap->try_allocate({6 * MiB}) != 0);
  CHECK(heap->try_allocate({1}) == 0);

  set_outside_use(*heap, {.allocations = kUse.allocations});
  CHECK(heap->try_allocate({10 * MiB}) != 0);
  CHECK(taken_from(driver) == 16 * MiB);
}

TEST_CASE("outside use beyond the limit stops growth, but not reuse") {
  const auto heap =
      runtime().create_heap(new_device(), {.limit = 8 * MiB, .stitch = either_stitch_mode()});
  allocate_and_free(*heap, {4 * MiB});
  set_outside_use(*heap, kUse);
  CHECK(heap->try_allocate({4 * MiB}) != 0);
  CHECK(heap->try_allocate({1}) == 0);
  validate(*heap);
}

TEST_CASE("outside use does not count against the device, since it may have no pages") {
  HostDriver& driver = new_device();
  const auto heap = runtime().create_heap(driver, {});
  const std::size_t all = driver.info().total_bytes;
  set_outside_use(*heap, {.live_bytes = all, .live_blocks = 1, .held_bytes = all});
  CHECK(heap->try_allocate({.nbytes = 64 * MiB, .library = Library::CuPy}) != 0);
}

TEST_CASE("room that is promised to a library is not taken by the heap as well") {
  const auto heap = runtime().create_heap(new_device(), {.limit = 16 * MiB});
  heap->allocate({4 * MiB});
  CHECK(promise_room(*heap, {.nbytes = 64 * MiB}) == 12 * MiB);

  auto allocating = std::async(std::launch::async, [&] { return heap->try_allocate({2 * MiB}); });
  CHECK(still_waiting(allocating));
  std::size_t taken = 0;
  SUBCASE("the library leaves some") { taken = 10 * MiB; }
  SUBCASE("the library takes it all") { taken = 12 * MiB; }
  set_outside_use(*heap, {.held_bytes = taken});
  end_promise(*heap);
  CHECK((allocating.get() != 0) == (taken == 10 * MiB));
  CHECK(heap->stats().peak_held_bytes == 16 * MiB);
}

TEST_CASE("a library's own ceiling counts its blocks and no other library's") {
  const auto heap = runtime().create_heap(new_device(), {});
  const Request tensor{.nbytes = 8 * MiB, .library = Library::PyTorch, .ceiling = 8 * MiB};
  const Address array = heap->allocate({.nbytes = 32 * MiB, .library = Library::CuPy});
  CHECK(heap->try_allocate(tensor) != 0);
  heap->free(array);
  CHECK(heap->try_allocate(tensor) == 0);
}

TEST_CASE("each report of outside use replaces the last in the statistics") {
  const auto heap = runtime().create_heap(new_device(), {.limit = 16 * MiB});
  heap->allocate({3 * MiB});
  set_outside_use(*heap, kUse);
  set_outside_use(*heap,
                  {.live_bytes = MiB, .live_blocks = 1, .held_bytes = 2 * MiB, .allocations = 6});

  const Stats stats = heap->stats();
  CHECK(stats.live_bytes == 4 * MiB);
  CHECK(stats.peak_live_bytes == 6 * MiB);
  CHECK(stats.held_bytes == 6 * MiB);
  CHECK(stats.peak_held_bytes == 14 * MiB);
  CHECK(stats.live_blocks == 2);
  CHECK(stats.allocations == 7);
  CHECK(usage(*heap).idle_bytes == MiB);
  validate(*heap);
}

}  // namespace
}  // namespace gpuheap::testing
