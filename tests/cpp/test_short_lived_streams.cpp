// A program that makes a stream for every request must not make the heap's records pile up. Only a
// bare pool shows them.

#include "support.hpp"

namespace gpuheap::testing {
namespace {

constexpr std::size_t kPages = 100;
constexpr std::size_t kStreams = 3000;
constexpr std::size_t kFewRecords = 100;

struct Churn {
  static StreamKind either_kind() {
    StreamKind kind = StreamKind::Borrowed;
    SUBCASE("borrowed") { kind = StreamKind::Borrowed; }
    SUBCASE("owned") { kind = StreamKind::Lasting; }
    return kind;
  }

  // Tells the pool what `OwnedStream` tells a heap.
  void with_new_stream(StreamKind kind, const std::function<void(const StreamRef&)>& use) {
    const StreamRef stream{driver.streams().create_stream(), kind};
    if (kind == StreamKind::Lasting) heap.pool.tidy(*heap.timeline.target(stream).stream);
    use(stream);
    if (kind == StreamKind::Lasting) heap.timeline.forget(driver, stream.handle);
    driver.streams().destroy_stream(stream.handle);
    most_records = std::max(most_records, heap.timeline.streams().size());
  }

  Block& allocate(const Request& request) {
    Block* block = heap.allocate(request);
    REQUIRE(block != nullptr);
    return *block;
  }

  void free(Block& block) { heap.pool.free(block, /*stream_exists=*/false); }

  HostDriver& driver = new_device();
  BarePool heap{driver, kPages * kGranule};
  std::size_t most_records = 0;
};

TEST_CASE_FIXTURE(Churn, "short-lived streams that allocate leave few records") {
  const StreamKind kind = either_kind();
  for (std::size_t i = 0; i < kStreams; ++i) {
    with_new_stream(kind, [&](const StreamRef& stream) {
      free(allocate({std::array{KiB, 100 * KiB, 3 * MiB}[i % 3], stream}));
    });
  }
  CHECK(most_records < kFewRecords);
  CHECK(heap.ledger.stats().peak_held_bytes <= 8 * MiB);
  heap.validate();
}

TEST_CASE_FIXTURE(Churn, "short-lived streams that use the blocks of another leave few records") {
  const StreamKind kind = either_kind();
  for (std::size_t i = 0; i < kStreams; ++i) {
    with_new_stream(kind, [&](const StreamRef& stream) {
      Block& block = allocate({MiB});
      heap.pool.used_on(block, *heap.timeline.target(stream).stream);
      free(block);
    });
  }
  CHECK(most_records < kFewRecords);
  heap.validate();
}

TEST_CASE_FIXTURE(Churn, "short-lived streams leave few records while the heap is never short") {
  for (std::size_t i = 0; i < kStreams; ++i) {
    with_new_stream(StreamKind::Lasting, [&](const StreamRef&) { free(allocate({MiB})); });
  }
  CHECK(most_records < kFewRecords);
  heap.validate();
}

TEST_CASE_FIXTURE(Churn, "short-lived streams that stitch leave few records and bounded aliases") {
  const StreamKind kind = either_kind();
  std::vector<Block*> pages(kPages);
  for (Block*& page : pages) page = &allocate({kGranule});

  // The heap is full, so each pair of holes that are no neighbours needs an alias of its own.
  for (std::size_t low = 0; low < kPages; ++low) {
    for (std::size_t high = low + 2; high < kPages; ++high) {
      free(*pages[low]);
      free(*pages[high]);
      with_new_stream(kind,
                      [&](const StreamRef& stream) { free(allocate({2 * kGranule, stream})); });
      pages[low] = &allocate({kGranule});
      pages[high] = &allocate({kGranule});
      if (pages[low]->place.address > pages[high]->place.address)
        std::swap(pages[low], pages[high]);
    }
  }
  REQUIRE(heap.ledger.stats().stitched_allocations > Aliases::kMostIdleAliases);
  CHECK(heap.pages.aliases().all().size() == Aliases::kMostIdleAliases);
  CHECK(most_records < kFewRecords);
  heap.validate();
}

TEST_CASE_FIXTURE(Churn, "a few large aliases are bounded by their pages") {
  std::vector<Block*> pages(kPages);
  for (Block*& page : pages) page = &allocate({kGranule});

  // Every second page but two is a hole, so no two aliases are the same.
  constexpr std::size_t kHoles = (kPages / 2) - 2;
  std::size_t most_pages = 0;
  for (std::size_t low = 0; low < kPages; low += 2) {
    for (std::size_t high = low + 2; high < kPages; high += 2) {
      std::ranges::sort(pages, {}, [](const Block* page) { return page->place.address; });
      for (std::size_t hole = 0; hole < kPages; hole += 2) {
        if (hole != low && hole != high) free(*std::exchange(pages[hole], nullptr));
      }
      free(allocate({kHoles * kGranule}));
      for (Block*& page : pages) {
        if (page == nullptr) page = &allocate({kGranule});
      }
      most_pages = std::max(most_pages, overhead_of(heap).mapped_pages - kPages);
    }
  }
  CHECK(most_pages >= Aliases::kMostIdlePages);
  CHECK(most_pages < Aliases::kMostIdlePages + kHoles);
}

TEST_CASE_FIXTURE(Churn, "the record of a destroyed stream outlasts the others while it has work") {
  std::optional<Latch> latch;
  Address busy = 0;
  with_new_stream(either_kind(), [&](const StreamRef& stream) {
    latch.emplace(driver, stream);
    Block& block = allocate({4 * MiB, stream});
    busy = block.place.address;
    free(block);
  });
  for (std::size_t i = 0; i < 2 * kFewRecords; ++i) {
    with_new_stream(StreamKind::Lasting, [&](const StreamRef& stream) {
      Block& block = allocate({4 * MiB, stream});
      REQUIRE(block.place.address != busy);
      free(block);
    });
  }
  CHECK(most_records < kFewRecords);

  latch.reset();
  wait_for_all_streams(driver);
  CHECK(allocate({8 * MiB}).place.address == busy);
}

}  // namespace
}  // namespace gpuheap::testing
