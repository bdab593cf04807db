// Threads use one heap at random, as correct programs may. The streams write and check every block,
// so memory that changes hands too early shows as a wrong byte, a data race or a fault.

#include <random>

#include "support.hpp"

namespace gpuheap::testing {
namespace {

constexpr std::size_t kLimit = 64 * MiB;
constexpr int kThreads = 4;
constexpr int kSteps = 1500;
constexpr std::size_t kMostBlocksPerThread = 10;

struct Shared {
  HostDriver& driver;
  Heap& heap;
  std::vector<StreamRef> streams;
  std::atomic<unsigned> marks{0};
  std::atomic<std::uint64_t> allocations{0};
  std::atomic<int> refusals{0};
  std::atomic<int> damaged{0};
};

class Worker {
 public:
  Worker(Shared& shared, unsigned seed) : shared_(shared), random_(seed) {}

  void run() {
    for (int turn = 0; turn < kSteps; ++turn) step();
    while (!blocks_.empty()) free();
  }

 private:
  struct Held {
    Content content;
    StreamRef stream;
    std::shared_future<void> written;
  };

  void step() {
    const std::size_t roll = below(100);
    if (roll < 40) return blocks_.size() < kMostBlocksPerThread ? allocate() : free();
    if (roll < 65) return free();
    if (roll < 70) return free_inside_a_stream_function();
    if (roll < 80) return check_on_any_stream();
    if (roll < 90) return stall_a_stream();
    if (roll < 93) return replace_owned_stream();
    if (roll < 96) return replace_borrowed_stream();
    if (roll < 99) return validate();
    latches_.clear();
    heap_.trim();
  }

  void allocate() {
    const StreamRef writer = some_stream();
    const std::size_t largest = std::array{kLargestTiny, kLargestSmall, 12 * MiB}[below(3)];
    Request request{.nbytes = 1 + below(largest),
                    .stream = below(8) == 0 ? kAnyStream : writer,
                    .alignment = below(4) == 0 ? std::size_t{1} << below(22) : kMinAlignment,
                    .effort = Effort::Reuse};
    Address address = heap_.try_allocate(request);
    if (address == 0) {
      // A thread that may wait holds no latch. Those of the others make the wait a real one.
      latches_.clear();
      request.effort = Effort::Wait;
      address = heap_.try_allocate(request);
    }
    if (address == 0) {
      ++shared_.refusals;
      return;
    }
    ++shared_.allocations;
    CHECK(address % request.alignment == 0);

    const Content content{address, request.nbytes, static_cast<std::uint8_t>(++shared_.marks)};
    const auto written = std::make_shared<std::promise<void>>();
    blocks_.push_back({content, request.stream, written->get_future().share()});
    queue(driver_, writer, [content, written] {
      content.write();
      written->set_value();
    });
  }

  void check_on(const Held& block, const StreamRef& reader) {
    if (block.stream.kind != StreamKind::Device) {
      CHECK(heap_.used_on(block.content.address, reader));
    }
    queue(driver_, reader, [block, &damaged = shared_.damaged] {
      block.written.wait();
      if (!block.content.intact()) ++damaged;
    });
  }

  void check_on_any_stream() {
    if (!blocks_.empty()) check_on(blocks_[below(blocks_.size())], some_stream());
  }

  // Its last check is on its own stream if it can be, since another would send every free down the
  // slow path.
  Address give_up_a_block() {
    std::swap(blocks_[below(blocks_.size())], blocks_.back());
    const Held block = std::move(blocks_.back());
    blocks_.pop_back();
    check_on(block, exists(block.stream) ? block.stream : some_stream());
    return block.content.address;
  }

  void free() {
    if (!blocks_.empty()) heap_.free(give_up_a_block());
  }

  void free_inside_a_stream_function() {
    if (blocks_.empty()) return;
    const Address address = give_up_a_block();
    queue(driver_, some_stream(), [&heap = heap_, address] { heap.free(address); });
  }

  void stall_a_stream() {
    if (latches_.size() == 3) latches_.pop_front();
    latches_.emplace_back(driver_, some_stream());
  }

  void replace_owned_stream() { owned_.emplace(heap_); }

  void replace_borrowed_stream() {
    driver_.destroy_stream(std::exchange(borrowed_, driver_.create_stream()));
  }

  void validate() {
    heap_.validate();
    CHECK(heap_.stats().peak_held_bytes <= kLimit);
  }

  [[nodiscard]] std::vector<StreamRef> streams() const {
    std::vector<StreamRef> all = shared_.streams;
    all.insert(all.end(), {owned_->ref(), {borrowed_}, {kPerThreadStream}});
    return all;
  }

  [[nodiscard]] bool exists(const StreamRef& stream) const {
    return stream.kind != StreamKind::Device &&
           std::ranges::count(streams(), stream.handle, &StreamRef::handle) > 0;
  }

  StreamRef some_stream() {
    const std::vector<StreamRef> all = streams();
    return all[below(all.size())];
  }

  std::size_t below(std::size_t bound) { return random_() % bound; }

  Shared& shared_;
  HostDriver& driver_ = shared_.driver;
  Heap& heap_ = shared_.heap;
  std::mt19937_64 random_;
  std::optional<OwnedStream> owned_{std::in_place, heap_};
  StreamHandle borrowed_ = driver_.create_stream();
  std::deque<Latch> latches_;
  std::vector<Held> blocks_;
};

void stress(StreamKind kind_of_shared_streams, unsigned seed) {
  const bool stitch = either_stitch_mode();
  HostDriver& driver = new_device();
  const auto heap = create_heap(driver, {.limit = kLimit, .stitch = stitch});
  Shared shared{driver, *heap, {StreamRef{}}};
  for (int i = 0; i < 2; ++i) {
    shared.streams.push_back({driver.create_stream(), kind_of_shared_streams});
  }

  std::vector<std::future<void>> threads;
  for (int i = 0; i < kThreads; ++i) {
    threads.push_back(std::async(std::launch::async, [&, i] { Worker(shared, seed + i).run(); }));
  }
  for (std::future<void>& thread : threads) CHECK_NOTHROW(thread.get());
  wait_for_all_streams(driver);
  heap->trim();
  heap->validate();

  const Stats stats = heap->stats();
  CHECK(shared.damaged.load() == 0);
  CHECK(stats.allocations == shared.allocations.load());
  CHECK(stats.live_blocks == 0);
  CHECK(stats.held_bytes == 0);
  CHECK(taken_from(driver) == 0);
  // The run proves little unless it got to the hard cases.
  CHECK(shared.refusals.load() > 0);
  CHECK((stats.stitched_allocations > 0) == stitch);
}

TEST_CASE("blocks keep their content while threads share a heap under a tight limit") {
  stress(StreamKind::Lasting, 100);
}

TEST_CASE("blocks keep their content while threads share a heap and pooled streams") {
  stress(StreamKind::Pooled, 200);
}

}  // namespace
}  // namespace gpuheap::testing
