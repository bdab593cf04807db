// A device that lacks the virtual-memory calls. The host driver throws if one is made all the same.

#include "support.hpp"

namespace gpuheap::testing {
namespace {

struct OldDevice {
  HostDriver& driver = new_device(/*virtual_memory=*/false);
  std::shared_ptr<Heap> heap = runtime().create_heap(driver, {.limit = 16 * MiB, .stitch = true});
};

TEST_CASE_FIXTURE(OldDevice, "without virtual memory blocks come from plain segments") {
  const std::size_t size = every_size();
  const Content block{heap->allocate({size}), size, 1};
  CHECK_FALSE(heap->stitching());
  const Span segment = find_segment(*heap, block.address).value();
  CHECK(segment.begin <= block.address);
  CHECK(segment.end >= block.address + size);
  CHECK(segment.size() == taken_from(driver));

  heap->free(block.address);
  trim(*heap);
  CHECK(taken_from(driver) == 0);
}

TEST_CASE_FIXTURE(OldDevice, "without virtual memory idle segments make way for a larger one") {
  std::vector<Content> survivors;
  for (const Address address : leave_two_holes(*heap)) {
    survivors.emplace_back(address, 4 * MiB, 1).write();
  }
  Content{heap->allocate({8 * MiB}), 8 * MiB, 2}.write();
  CHECK(std::ranges::all_of(survivors, &Content::intact));
  CHECK(heap->stats().stitched_allocations == 0);
  CHECK(heap->stats().peak_held_bytes == 16 * MiB);
  validate(*heap);

  close_heap(*heap);
  CHECK(taken_from(driver) == 0);
}

TEST_CASE_FIXTURE(OldDevice, "without virtual memory what needs pages is refused with the cause") {
  CHECK_THROWS_WITH_AS(reserve_private(*heap, kGranule), doctest::Contains("this device lacks"),
                       Error);
  CHECK_THROWS_WITH_AS(find_pages(*heap, heap->allocate({MiB})),
                       doctest::Contains("plain segments"), Error);
}

}  // namespace
}  // namespace gpuheap::testing
