// PyTorch's streams: memory leaves one only when all of them, the taker aside, have passed the
// free.

#include "support.hpp"

namespace gpuheap::testing {
namespace {

constexpr std::size_t kSize = 8 * MiB;

struct Pool {
  StreamRef new_stream(StreamKind kind) {
    const StreamRef stream{driver.create_stream(), kind};
    heap->introduce_stream(stream);
    return stream;
  }

  void begin_capture(const StreamRef& stream) { driver.streams().begin_capture(stream.handle); }
  auto end_capture(const StreamRef& stream) { return driver.streams().end_capture(stream.handle); }

  HostDriver& driver = new_device();
  std::shared_ptr<Heap> heap = create_heap(driver, {.limit = kSize});
  StreamRef owner = new_stream(StreamKind::Pooled);
  StreamRef sibling = new_stream(StreamKind::Pooled);
  StreamRef taker = new_stream(StreamKind::Pooled);
  StreamRef outsider = new_stream(StreamKind::Lasting);
};

TEST_CASE_FIXTURE(Pool, "memory stays on a pooled stream until its siblings have passed the free") {
  const std::size_t size = every_size();
  Latch latch(driver, sibling);
  const Address old = allocate_and_free(*heap, {size, owner});
  for (const StreamRef& stream : {taker, outsider, kAnyStream}) {
    CHECK_FALSE(can_reuse(*heap, old, size, stream));
  }
  latch.release();
  driver.synchronize(sibling.handle);
  CHECK(can_reuse(*heap, old, size, taker));
}

TEST_CASE_FIXTURE(Pool, "the default stream is a sibling of the pooled streams") {
  const Latch latch(driver, {});
  CHECK_FALSE(can_reuse(*heap, allocate_and_free(*heap, {kSize, owner}), kSize, taker));
}

TEST_CASE_FIXTURE(Pool, "a pooled stream reuses its own memory whatever its siblings do") {
  const Latch own_work(driver, owner);
  const Latch siblings_work(driver, sibling);
  // Another size, so that the block is not simply handed back whole.
  CHECK(can_reuse(*heap, allocate_and_free(*heap, {kSize, owner}), kSize / 2, owner));
}

TEST_CASE_FIXTURE(Pool, "a pooled stream takes a sibling's memory without waiting for itself") {
  const Latch latch(driver, taker);
  CHECK(can_reuse(*heap, allocate_and_free(*heap, {kSize, owner}), kSize, taker));
}

TEST_CASE_FIXTURE(Pool, "memory that a busy pooled stream adopted does not pass on as clean") {
  // Two fill a page, which leaves nothing clean to adopt.
  const Address old = heap->allocate({kLargestSmall, owner});
  heap->allocate({kLargestSmall, owner});
  heap->free(old);
  const Latch latch(driver, taker);
  REQUIRE(heap->allocate({8 * KiB, taker}) == old);
  CHECK_FALSE(can_reuse(*heap, old + (8 * KiB), 8 * KiB, outsider));
}

TEST_CASE_FIXTURE(Pool, "a stream outside the pool neither holds its memory up nor waits for it") {
  SUBCASE("the outsider is busy") {
    const Latch latch(driver, outsider);
    CHECK(can_reuse(*heap, allocate_and_free(*heap, {kSize, owner}), kSize, taker));
  }
  SUBCASE("the pool is busy") {
    const Latch latch(driver, sibling);
    CHECK(can_reuse(*heap, allocate_and_free(*heap, {kSize, outsider}), kSize, taker));
  }
}

TEST_CASE_FIXTURE(Pool, "trimming waits for a sibling that uses a block without saying so") {
  const Content block{heap->allocate({kSize, owner}), kSize, 1};
  Latch latch(driver, sibling);
  queue(driver, sibling, [block] { block.write(); });
  heap->free(block.address);

  auto trimming = std::async(std::launch::async, [&] { heap->trim(); });
  CHECK(still_waiting(trimming));
  CHECK(heap->stats().held_bytes == kSize);
  latch.release();
  trimming.get();
  CHECK(heap->stats().held_bytes == 0);
}

TEST_CASE_FIXTURE(Pool,
                  "a capturing sibling holds memory up only for its work before the capture") {
  Latch latch(driver, sibling);
  const std::unique_ptr<Fence> earlier_work = driver.fence(sibling.handle);
  heap->announce_captures(true);
  begin_capture(sibling);
  const Address old = allocate_and_free(*heap, {kSize, owner});
  CHECK_FALSE(can_reuse(*heap, old, kSize, taker));

  latch.release();
  wait_for(*earlier_work);
  CHECK(can_reuse(*heap, old, kSize, taker));
  CHECK_NOTHROW(end_capture(sibling));
}

TEST_CASE_FIXTURE(Pool, "a sibling counts again once its capture has ended") {
  heap->announce_captures(true);
  begin_capture(sibling);
  const Address old = allocate_and_free(*heap, {kSize, owner});
  REQUIRE(heap->allocate({kSize, taker}) == old);
  end_capture(sibling);
  heap->announce_captures(false);

  const Latch latch(driver, sibling);
  heap->free(old);
  CHECK_FALSE(can_reuse(*heap, old, kSize, owner));
}

TEST_CASE_FIXTURE(Pool, "announcing a capture keeps the capturing stream's memory within reach") {
  bool announced = false;
  SUBCASE("announced") { announced = true; }
  SUBCASE("not announced") { announced = false; }
  const Address old = allocate_and_free(*heap, {kSize, owner});
  if (announced) heap->announce_captures(true);
  begin_capture(owner);
  CHECK(can_reuse(*heap, old, kSize, taker) == announced);
  CHECK_NOTHROW(end_capture(owner));
}

TEST_CASE_FIXTURE(Pool, "a block freed during an announced capture is not kept for the graph") {
  bool announced = false;
  SUBCASE("announced") { announced = true; }
  SUBCASE("not announced") { announced = false; }
  const Address old = heap->allocate({kSize, owner});
  if (announced) heap->announce_captures(true);
  begin_capture(owner);
  heap->free(old);
  const auto graph = end_capture(owner);
  CHECK(can_reuse(*heap, old, kSize, owner) == announced);
}

TEST_CASE_FIXTURE(Pool, "a block allocated during a capture is kept until the graph is gone") {
  StreamRef last_used;
  SUBCASE("on the stream that was used last") { last_used = owner; }
  SUBCASE("on another") { last_used = sibling; }
  heap->introduce_stream(last_used);
  begin_capture(owner);
  const Address old = heap->allocate({kSize, owner});
  auto graph = end_capture(owner);
  heap->free(old);
  CHECK_FALSE(can_reuse(*heap, old, kSize, owner));
  graph.reset();
  CHECK(can_reuse(*heap, old, kSize, owner));
}

TEST_CASE_FIXTURE(Pool, "the device is not fenced until every announced capture is over") {
  const StreamRef unknown{driver.create_stream()};
  const Address old = allocate_and_free(*heap, {kSize, kAnyStream});
  heap->announce_captures(true);
  heap->announce_captures(true);
  begin_capture(unknown);
  heap->announce_captures(false);
  CHECK(heap->try_allocate({kSize, taker}) == 0);
  CHECK_NOTHROW(end_capture(unknown));

  heap->announce_captures(false);
  CHECK(heap->try_allocate({kSize, taker}) == old);
}

}  // namespace
}  // namespace gpuheap::testing
