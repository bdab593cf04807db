// What a library frees stays with that library and stream until the whole device has passed the
// free, and for as long as a graph may name it.

#include "support.hpp"

namespace gpuheap::testing {
namespace {

constexpr std::size_t kSize = 16 * MiB;

struct Libraries {
  StreamRef new_stream() { return {driver.streams().create_stream(), StreamKind::Lasting}; }

  static Request tensor(std::size_t nbytes, const StreamRef& stream) {
    return {.nbytes = nbytes, .stream = stream, .library = Library::PyTorch};
  }

  // Whether requests like this one can have the memory at `address` now. They keep all they get.
  bool reaches(Request request, Address address) {
    request.effort = Effort::Reuse;
    while (const Address got = heap->try_allocate(request)) {
      if (Span{got, got + request.nbytes}.contains(address)) return true;
    }
    return false;
  }

  // A tensor that was live during the capture of `graph`, and was freed afterwards.
  Address freed_beside_a_graph(std::size_t nbytes) {
    const Address address = heap->allocate(tensor(nbytes, owner));
    graph = declare_capture(driver);
    graph->end();
    heap->free(address);
    return address;
  }

  HostDriver& driver = new_device();
  std::shared_ptr<Heap> heap = runtime().create_heap(driver, {.limit = kSize});
  StreamRef owner = new_stream();
  StreamRef taker = new_stream();
  StreamRef unheard_of{driver.streams().create_stream()};
  std::shared_ptr<DeclaredCapture> graph;
};

TEST_CASE_FIXTURE(Libraries, "memory leaves its library and stream only after all streams") {
  const std::size_t size = every_size();
  Latch latch(driver, unheard_of);
  const Address old = allocate_and_free(*heap, tensor(size, owner));
  const Request array{.nbytes = size, .stream = owner, .library = Library::CuPy};
  for (const Request& other :
       {tensor(size, taker), array, Request{size, owner}, Request{size, kAnyStream}}) {
    CHECK_FALSE(reaches(other, old));
  }
  latch.release();
  driver.streams().synchronize(unheard_of.handle);
  CHECK(reaches(array, old));
}

TEST_CASE_FIXTURE(Libraries, "the taker's own earlier work counts too") {
  const Latch latch(driver, taker);
  CHECK_FALSE(reaches(tensor(kSize, taker), allocate_and_free(*heap, tensor(kSize, owner))));
}

TEST_CASE_FIXTURE(Libraries, "a library reuses its stream's memory whatever the device does") {
  const Latch own_work(driver, owner);
  const Latch other_work(driver, unheard_of);
  // Another size, so that the block is not simply handed back whole.
  CHECK(reaches(tensor(kSize / 2, owner), allocate_and_free(*heap, tensor(kSize, owner))));
}

TEST_CASE_FIXTURE(Libraries, "the heap's own blocks wait only for their own stream") {
  const Latch latch(driver, unheard_of);
  CHECK(reaches(tensor(kSize, taker), allocate_and_free(*heap, {kSize, owner})));
}

TEST_CASE_FIXTURE(Libraries, "a library waits briefly for what another has freed on its stream") {
  heap->set_limit({});
  Latch latch(driver, owner);
  allocate_and_free(*heap, {.nbytes = 5 * GiB, .stream = owner, .library = Library::CuPy});
  std::size_t held = 5 * GiB;
  SUBCASE("the work ends while the allocation keeps asking") {
    driver.before_call(12, [&] {
      latch.release();
      driver.queues().synchronize(owner.handle);
    });
  }
  SUBCASE("the work does not end") { held = 6 * GiB; }
  heap->allocate(tensor(GiB, owner));
  driver.fail_call(0);
  CHECK(round_down(heap->stats().held_bytes, GiB) == held);
}

TEST_CASE_FIXTURE(Libraries, "a library that keeps to one stream never fences the device") {
  driver.queues().begin_capture(unheard_of.handle);
  for (const std::size_t size : {MiB, 2 * MiB, 8 * MiB, std::size_t{512}}) {
    allocate_and_free(*heap, tensor(size, owner));
  }
  CHECK_NOTHROW(driver.queues().end_capture(unheard_of.handle));
}

TEST_CASE_FIXTURE(Libraries, "trimming waits for a stream that uses a block without saying so") {
  const Content block{heap->allocate(tensor(kSize, owner)), kSize, 1};
  Latch latch(driver, unheard_of);
  queue(driver, unheard_of, [block] { block.write(); });
  heap->free(block.address);

  auto trimming = std::async(std::launch::async, [&] { trim(*heap); });
  CHECK(still_waiting(trimming));
  CHECK(heap->stats().held_bytes == kSize);
  latch.release();
  trimming.get();
  CHECK(heap->stats().held_bytes == 0);
}

TEST_CASE_FIXTURE(Libraries, "emptying the cache waits for work that is younger than the free") {
  allocate_and_free(*heap, tensor(kSize, owner));
  allocate_and_free(*heap, {2 * MiB, taker});  // The device is seen to pass the first free.
  Latch latch(driver, unheard_of);
  auto emptying = std::async(std::launch::async, [&] { empty_cache(*heap, Library::PyTorch); });
  CHECK(still_waiting(emptying));
  latch.release();
  emptying.get();
  CHECK(heap->stats().held_bytes == 0);
}

TEST_CASE_FIXTURE(Libraries, "emptying a cache that may free no segment does not wait for ever") {
  heap->allocate(tensor(2 * MiB, owner));
  const Content block{allocate_and_free(*heap, tensor(4 * MiB, owner)), 4 * MiB, 1};
  const Latch latch(driver, unheard_of);
  empty_cache(*heap, Library::PyTorch);
  CHECK(heap->stats().held_bytes == 6 * MiB);
  block.write();  // It is still mapped.
}

TEST_CASE_FIXTURE(Libraries, "equal blocks of a graph come back in the order of their making") {
  const Request input = tensor(every_size() / 2, owner);
  const auto allocate_three = [&] {
    return std::array{heap->allocate(input), heap->allocate(input), heap->allocate(input)};
  };
  const std::array inputs = allocate_three();
  graph = declare_capture(driver);
  graph->end();
  for (const int freed : {1, 0, 2}) heap->free(inputs.at(freed));
  CHECK(allocate_three() == inputs);
  graph->drop_graph();
}

TEST_CASE_FIXTURE(Libraries, "a tensor that a capture has recorded is reused beside its graph") {
  const Address old = heap->allocate(tensor(kSize, owner));
  graph = declare_capture(driver);
  driver.queues().begin_capture(taker.handle);
  heap->used_on(old, taker);
  const auto kept_alive = driver.queues().end_capture(taker.handle);
  graph->end();
  heap->free(old);
  CHECK(heap->try_allocate(tensor(kSize, owner)) == old);
  graph->drop_graph();
}

TEST_CASE_FIXTURE(Libraries, "the device is not fenced until every declared capture is over") {
  const Address old = heap->allocate({kSize, kAnyStream});
  const auto first = declare_capture(driver);
  const auto second = declare_capture(driver);
  driver.queues().begin_capture(unheard_of.handle);
  heap->free(old);
  first->end();
  CHECK(heap->try_allocate({kSize, taker}) == 0);
  CHECK_NOTHROW(driver.queues().end_capture(unheard_of.handle));

  second->end();
  CHECK(heap->try_allocate({kSize, taker}) == old);
}

TEST_CASE_FIXTURE(Libraries,
                  "memory that was freed before a declared capture is within its reach") {
  const Address old = allocate_and_free(*heap, tensor(kSize, owner));
  graph = declare_capture(driver);
  driver.queues().begin_capture(owner.handle);
  CHECK(heap->try_allocate({.nbytes = kSize, .stream = owner, .library = Library::CuPy}) == old);
  CHECK_NOTHROW(driver.queues().end_capture(owner.handle));
  graph->drop_graph();
}

TEST_CASE_FIXTURE(Libraries, "a capture is not declared in the middle of a fence over the device") {
  std::promise<void> entered;
  std::promise<void> may_leave;
  auto fencing = std::async(std::launch::async, [&] {
    return driver.captures().unless_open([&] {
      entered.set_value();
      may_leave.get_future().wait();
      return true;
    });
  });
  entered.get_future().wait();
  auto declaring = std::async(std::launch::async, [&] { return driver.captures().declare(); });
  CHECK(still_waiting(declaring));
  may_leave.set_value();
  CHECK(fencing.get());
  graph = declaring.get();
  CHECK(driver.captures().fence_device() == nullptr);
  graph->drop_graph();
}

TEST_CASE_FIXTURE(Libraries,
                  "what a graph may name goes only to its own stream, for the same size") {
  const std::size_t size = every_size();
  const Address old = freed_beside_a_graph(size);
  trim(*heap);
  empty_cache(*heap, Library::CuPy);
  CHECK(locate(*heap, old).kind == Location::Kind::Unused);
  Content{old, size, 1}.write();  // It is still mapped.
  CHECK_FALSE(reaches(tensor(size, taker), old));
  CHECK_FALSE(reaches(tensor(size / 2, owner), old));
  CHECK_FALSE(reaches({.nbytes = size, .stream = owner, .library = Library::CuPy}, old));
  validate(*heap);
  CHECK(heap->allocate(tensor(size, owner)) == old);

  heap->free(old);
  CHECK_FALSE(reaches(tensor(size, taker), old));
  graph->drop_graph();
  CHECK(reaches(tensor(size, taker), old));
}

TEST_CASE_FIXTURE(Libraries, "at the limit a stream splits its named memory, and it stays there") {
  heap->set_limit({.limit = kSize + (4 * MiB)});
  const Address workspace = heap->allocate(tensor(4 * MiB, taker));
  const Address old = freed_beside_a_graph(kSize);
  heap->free(workspace);
  const std::array parts{heap->allocate(tensor(12 * MiB, owner)),
                         heap->allocate(tensor(4 * MiB, owner))};
  CHECK(parts == std::array{old, old + (12 * MiB)});
  for (const Address part : parts) heap->free(part);
  trim(*heap);
  CHECK(heap->stats().held_bytes == kSize + (4 * MiB));
  graph->drop_graph();
  trim(*heap);
  CHECK(heap->stats().held_bytes == 0);
}

TEST_CASE_FIXTURE(Libraries, "work beside an open capture does not hold the sum of its blocks") {
  heap->set_limit({});
  graph = declare_capture(driver);
  for (std::size_t turn = 0; turn < 30; ++turn) {
    allocate_and_free(*heap, tensor((64 * MiB) - (turn * 4 * KiB), owner));
  }
  CHECK(heap->stats().held_bytes <= 128 * MiB);
  graph->drop_graph();
}

TEST_CASE_FIXTURE(Libraries, "a later graph does not keep what was freed before its capture") {
  heap->set_limit({});
  for (std::size_t size = 2 * MiB; size <= 20 * MiB; size += 2 * MiB) {
    const std::shared_ptr<DeclaredCapture> earlier = graph;
    freed_beside_a_graph(size);
    if (earlier != nullptr) earlier->drop_graph();
  }
  trim(*heap);
  CHECK(heap->stats().held_bytes == 20 * MiB);
}

TEST_CASE_FIXTURE(Libraries, "emptying a cache that is empty waits for nothing") {
  const Latch latch(driver, unheard_of);
  allocate_and_free(*heap, tensor(kSize, owner));
  empty_cache(*heap, Library::CuPy);
  CHECK(heap->stats().held_bytes == kSize);
}

TEST_CASE_FIXTURE(Libraries, "another library's idle memory does not count against a ceiling") {
  heap->set_limit({});
  const Latch latch(driver, unheard_of);
  allocate_and_free(*heap, {.nbytes = 2 * kSize, .stream = taker, .library = Library::CuPy});
  Request limited = tensor(kSize, owner);
  limited.ceiling = kSize;
  CHECK(heap->try_allocate(limited) != 0);
}

TEST_CASE_FIXTURE(Libraries, "a lowered ceiling bars growth, and not what the library has cached") {
  heap->set_limit({});
  allocate_and_free(*heap, tensor(2 * kSize, owner));
  Request limited = tensor(kSize, owner);
  limited.ceiling = 0;
  CHECK(heap->try_allocate(limited) != 0);
  CHECK(heap->try_allocate(limited) != 0);
  CHECK(heap->try_allocate(limited) == 0);
}

TEST_CASE_FIXTURE(Libraries, "a graph names no block that was made after its capture") {
  graph = declare_capture(driver);
  graph->end();
  CHECK(reaches(tensor(kSize, taker), allocate_and_free(*heap, tensor(kSize, owner))));
}

TEST_CASE_FIXTURE(Libraries, "a dead graph's memory waits for the replays that are under way") {
  const Address old = freed_beside_a_graph(kSize);
  trim(*heap);
  const Latch replay(driver, unheard_of);
  graph->drop_graph();
  CHECK_FALSE(reaches(tensor(kSize, taker), old));
}

TEST_CASE_FIXTURE(Libraries, "only its own library lets go of what a graph may name") {
  const Address old = freed_beside_a_graph(kSize);
  CHECK(heap->try_allocate({.nbytes = kSize, .stream = taker, .library = Library::CuPy}) == 0);
  SUBCASE("as the last resort") { CHECK(heap->try_allocate(tensor(kSize, taker)) == old); }
  SUBCASE("when it empties its cache") {
    empty_cache(*heap, Library::PyTorch);
    CHECK(heap->stats().held_bytes == 0);
  }
}

TEST_CASE_FIXTURE(Libraries,
                  "a small named block outlasts an emptied cache while tensors are left") {
  const Address survivor = heap->allocate(tensor(512, owner));
  const Address old = freed_beside_a_graph(4 * MiB);
  empty_cache(*heap, Library::PyTorch);
  Content{old, 4 * MiB, 1}.write();
  CHECK(heap->stats().held_bytes == 6 * MiB);
  heap->free(survivor);
  empty_cache(*heap, Library::PyTorch);
  CHECK(heap->stats().held_bytes == 0);
}

TEST_CASE_FIXTURE(Libraries, "a block allocated during a capture is kept until the graph is gone") {
  driver.queues().begin_capture(owner.handle);
  const Address old = heap->allocate(tensor(kSize, owner));
  auto captured = driver.queues().end_capture(owner.handle);
  Latch latch(driver, unheard_of);
  heap->free(old);
  CHECK_FALSE(reaches(tensor(kSize, owner), old));

  captured.reset();
  CHECK_FALSE(reaches(tensor(kSize, taker), old));
  latch.release();
  driver.streams().synchronize(unheard_of.handle);
  CHECK(heap->try_allocate(tensor(kSize, taker)) == old);
}

}  // namespace
}  // namespace gpuheap::testing
