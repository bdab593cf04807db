// Closing a heap under the feet of other threads.

#include <latch>

#include "support.hpp"

namespace gpuheap::testing {
namespace {

constexpr const char* kClosed = "The heap is closed.";

// It touches no block: work that is queued after a close has begun is the program's own fault.
void use_until_closed(Heap& heap, std::latch& started) {
  for (std::size_t turn = 0;; ++turn) {
    if (turn == 8) started.count_down();
    const OwnedStream stream(heap);
    const Address large = heap.try_allocate({(1 + (turn % 7)) * 2 * MiB, stream.ref()});
    const Address tiny = heap.try_allocate({100, kAnyStream});
    heap.used_on(large, {});
    heap.free(large);
    heap.free(tiny);
    trim(heap);
    validate(heap);
  }
}

TEST_CASE("threads that use a heap while it closes are told so, and all memory goes back") {
  const bool stitch = either_stitch_mode();
  HostDriver& driver = new_device();
  for (int round = 0; round < 30; ++round) {
    const auto heap = runtime().create_heap(driver, {.limit = 16 * MiB, .stitch = stitch});
    std::latch started(3);
    std::array<std::future<void>, 3> users;
    for (std::future<void>& user : users) {
      user = std::async(std::launch::async, [&] { use_until_closed(*heap, started); });
    }
    started.wait();
    auto second_close = std::async(std::launch::async, [&] { close_heap(*heap); });
    close_heap(*heap);
    CHECK(heap->closed());
    second_close.get();
    for (std::future<void>& user : users)
      CHECK_THROWS_WITH_AS(user.get(), kClosed, InvalidArgument);
    CHECK(taken_from(driver) == 0);
  }
}

TEST_CASE("closing ends the calls that wait, but itself waits for queued work") {
  HostDriver& driver = new_device();
  const auto heap =
      runtime().create_heap(driver, {.limit = 8 * MiB, .stitch = either_stitch_mode()});
  const OwnedStream stream(*heap);
  Latch latch(driver, stream.ref());
  const Content block{heap->allocate({8 * MiB, stream.ref()}), 8 * MiB, 1};
  queue(driver, stream.ref(), [block] { block.write(); });
  heap->free(block.address);

  auto allocating = std::async(std::launch::async, [&] { heap->allocate({8 * MiB}); });
  auto trimming = std::async(std::launch::async, [&] { trim(*heap); });
  CHECK(still_waiting(allocating));
  auto closing = std::async(std::launch::async, [&] { close_heap(*heap); });
  CHECK_THROWS_WITH_AS(allocating.get(), kClosed, InvalidArgument);
  CHECK_THROWS_WITH_AS(trimming.get(), kClosed, InvalidArgument);
  CHECK(still_waiting(closing));
  CHECK(taken_from(driver) == 8 * MiB);

  latch.release();
  closing.get();
  CHECK(taken_from(driver) == 0);
}

TEST_CASE("a stream function may free a block while the heap closes") {
  HostDriver& driver = new_device();
  const auto heap = runtime().create_heap(driver, {.limit = 8 * MiB});
  const OwnedStream stream(*heap);
  const Address block = heap->allocate({8 * MiB, stream.ref()});
  Latch latch(driver, stream.ref());
  FreedBlock freed;
  queue(driver, stream.ref(), [&] { freed = heap->try_free(block); });

  auto closing = std::async(std::launch::async, [&] { close_heap(*heap); });
  CHECK(still_waiting(closing));
  latch.release();
  closing.get();
  CHECK(freed.requested == 8 * MiB);
  CHECK(taken_from(driver) == 0);
}

}  // namespace
}  // namespace gpuheap::testing
