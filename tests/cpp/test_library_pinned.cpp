// The pinned memory of PyTorch and CuPy.

#include "pinned/pinned_heap.hpp"
#include "support.hpp"

namespace gpuheap::testing {
namespace {

struct Pinned {
  Pinned() = default;
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  ~Pinned() { heap.trim(); }

  Address use_and_free(std::size_t nbytes, Library library) {
    const Address address = heap.try_allocate(nbytes, &driver, library);
    heap.free(address);
    return address;
  }

  HostDriver& driver = new_device();
  PinnedHeap& heap = runtime().pinned_heap(DriverKind::Host);
};

TEST_CASE_FIXTURE(Pinned, "a library's pinned block goes to no other library") {
  const std::size_t size = every_size();
  const Address old = use_and_free(size, Library::CuPy);
  CHECK(use_and_free(size, Library::PyTorch) != old);
  CHECK(use_and_free(size, Library::Buffers) != old);
  CHECK(use_and_free(size, Library::CuPy) == old);
}

TEST_CASE_FIXTURE(Pinned,
                  "rising batches that each wait for their copy hold no more than PyTorch's") {
  const StreamRef stream{driver.streams().create_stream()};
  std::optional<Latch> earlier_copy;
  for (std::size_t size = 2 * MiB; size <= 128 * MiB; size += 2 * MiB) {
    const Address batch = heap.try_allocate(size, &driver, Library::PyTorch);
    earlier_copy.reset();
    driver.streams().synchronize(stream.handle);
    earlier_copy.emplace(driver, stream);
    heap.keep_for(batch, driver, stream.handle);
    heap.free(batch);
  }
  earlier_copy.reset();
  driver.streams().synchronize(stream.handle);
  CHECK(heap.stats().held_bytes <= 512 * MiB);
}

TEST_CASE_FIXTURE(Pinned, "a library's rising sizes break no capture and leave a short trail") {
  const StreamHandle undeclared = driver.streams().create_stream();
  driver.queues().begin_capture(undeclared);
  for (std::size_t size = 2 * MiB; size <= 64 * MiB; size += 2 * MiB) {
    use_and_free(size, Library::PyTorch);
  }
  CHECK_NOTHROW(driver.queues().end_capture(undeclared));
  CHECK(heap.stats().held_bytes < 2 * 64 * MiB);
}

TEST_CASE_FIXTURE(Pinned, "many live blocks of one odd size are rounded to whole pages only") {
  std::array<Address, 12> blocks{};
  for (Address& block : blocks) block = heap.try_allocate(17 * MiB + 1, &driver, Library::PyTorch);
  CHECK(heap.stats().held_bytes == blocks.size() * 18 * MiB);
  for (const Address block : blocks) heap.free(block);
}

TEST_CASE_FIXTURE(Pinned, "a library's pinned block goes only to a size of the same power of two") {
  const Address old = use_and_free(8 * MiB, Library::CuPy);
  CHECK(use_and_free(4 * MiB, Library::CuPy) != old);
  CHECK(use_and_free(5 * MiB, Library::CuPy) == old);
}

TEST_CASE_FIXTURE(Pinned, "a pinned block that a graph may name outlasts another library's trim") {
  const Address old = heap.try_allocate(8 * MiB, &driver, Library::CuPy);
  const auto graph = declare_capture(driver);
  graph->end();
  heap.free(old);
  heap.trim(Library::PyTorch);
  CHECK(heap.stats().held_bytes == 8 * MiB);

  SUBCASE("until the library empties its cache") { heap.trim(Library::CuPy); }
  SUBCASE("until the graph is gone") {
    graph->drop_graph();
    heap.trim();
  }
  CHECK(heap.stats().held_bytes == 0);
  graph->drop_graph();
}

}  // namespace
}  // namespace gpuheap::testing
