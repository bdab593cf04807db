// Blocks that are allocated and freed with no stream, as by `cudaMalloc` and `cudaFree`.

#include "support.hpp"

namespace gpuheap::testing {
namespace {

struct AnyStream {
  HostDriver& driver = new_device();
  std::shared_ptr<Heap> heap = runtime().create_heap(driver, {.limit = 8 * MiB});
};

TEST_CASE_FIXTURE(AnyStream, "a block on any stream gets no memory that queued work still uses") {
  const std::size_t size = every_size();
  // The default stream has the same handle as `kAnyStream`, so it is the one to be mistaken for it.
  Latch latch(driver, {});
  const Address old = allocate_and_free(*heap, {size});
  CHECK_FALSE(can_reuse(*heap, old, size, kAnyStream));

  latch.release();
  wait_for_all_streams(driver);
  CHECK(can_reuse(*heap, old, size, kAnyStream));
}

TEST_CASE_FIXTURE(AnyStream, "a block on any stream is not reused until every stream is done") {
  const OwnedStream owned(*heap);
  StreamRef busy;
  bool destroyed = false;
  std::size_t size = 0;
  SUBCASE("the default stream") { size = every_size(); }
  SUBCASE("an owned stream") {
    busy = owned.ref();
    size = every_size();
  }
  SUBCASE("a destroyed stream that the heap never heard of") {
    busy = {driver.streams().create_stream()};
    destroyed = true;
    size = every_size();
  }
  Latch latch(driver, busy);
  if (destroyed) driver.streams().destroy_stream(busy.handle);

  const Address old = allocate_and_free(*heap, {size, kAnyStream});
  for (const StreamRef& taker : {kAnyStream, StreamRef{}, owned.ref()}) {
    CHECK_FALSE(can_reuse(*heap, old, size, taker));
  }
  latch.release();
  wait_for_all_streams(driver);
  CHECK(can_reuse(*heap, old, size, kAnyStream));
  validate(*heap);
}

TEST_CASE_FIXTURE(AnyStream, "at the limit a request waits for all work on a block on any stream") {
  const StreamRef unknown{driver.streams().create_stream()};
  const Content old{heap->allocate({8 * MiB, kAnyStream}), 8 * MiB, 1};
  Latch latch(driver, unknown);
  queue(driver, unknown, [old] { old.write(); });
  heap->free(old.address);

  auto allocating = std::async(std::launch::async, [&] {
    const Content next{heap->allocate({8 * MiB, kAnyStream}), 8 * MiB, 2};
    next.write();
    return next;
  });
  CHECK(still_waiting(allocating));
  latch.release();
  wait_for_all_streams(driver);
  CHECK(allocating.get().intact());
}

}  // namespace
}  // namespace gpuheap::testing
