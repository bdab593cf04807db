// Several pools over the same pages, budget and timeline.

#include <unistd.h>

#include "support.hpp"

namespace gpuheap::testing {
namespace {

struct TwoPools {
  Block* allocate_other(const Request& request) {
    return BarePool::allocate_from(other, heap.timeline, request);
  }
  void release_idle(Pool& pool) {
    pool.catch_up(nullptr, Timeline::Reach::Device);
    pool.release_idle([](const auto& step) { step(); });
  }

  HostDriver& driver = new_device();
  BarePool heap{driver, 16 * MiB};
  Pool other{heap, either_stitch_mode() ? BackingKind::Pages : BackingKind::Segments};
};

TEST_CASE_FIXTURE(TwoPools, "a pool's free memory reaches another pool only through the driver") {
  heap.pool.free(*heap.allocate({12 * MiB}), false);
  CHECK(allocate_other({8 * MiB}) == nullptr);
  release_idle(heap.pool);
  CHECK(allocate_other({8 * MiB}) != nullptr);
  CHECK(heap.ledger.stats().held_bytes == 8 * MiB);
  CHECK(taken_from(driver) == 8 * MiB);
  validate(heap, {&heap.pool, &other});
}

TEST_CASE_FIXTURE(TwoPools, "a busy stream holds back its blocks in every pool") {
  const StreamRef stream{driver.streams().create_stream(), StreamKind::Lasting};
  Latch latch(driver, stream);
  heap.pool.free(*heap.allocate({4 * MiB, stream}), false);
  other.free(*allocate_other({4 * MiB, stream}), false);
  release_idle(heap.pool);
  release_idle(other);
  CHECK(heap.ledger.stats().held_bytes == 8 * MiB);

  latch.release();
  wait_for_all_streams(driver);
  release_idle(heap.pool);
  release_idle(other);
  CHECK(taken_from(driver) == 0);
  validate(heap, {&heap.pool, &other});
}

TEST_CASE("the store knows who has received a page until the page is released") {
  BarePool heap(new_device(), 16 * MiB);
  const Span span = heap.pages.reserve(kGranule, PageStore::Owner::Program);
  REQUIRE(heap.pages.commit(span, kGranule));
  const Page page = heap.pages.table().pages_in({&span, 1}).front();
  close(heap.pages.export_page(page, 42).descriptor);
  CHECK(heap.pages.receivers_of(page) == std::set<pid_t>{42});
  heap.pages.release(span);
  CHECK(heap.pages.receivers_of(page).empty());
}

}  // namespace
}  // namespace gpuheap::testing
