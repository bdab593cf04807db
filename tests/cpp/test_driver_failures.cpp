// Something may go wrong at any call of the driver. The heap must pass the error on, or do without
// the call, and be as good as before.

#include <cstring>
#include <set>

#include "pinned/pinned_heap.hpp"
#include "support.hpp"
#include "transfer/staging.hpp"
#include "transfer/transfers.hpp"

namespace gpuheap::testing {
namespace {

constexpr const char* kFailed = "The host driver failed a call on request.";
constexpr const char* kRanShort = "The driver's own tables are full.";

enum class Mishap : std::uint8_t { CallFails, DriverRunsShort, MemoryIsTaken, ContextIsLost };

class Scenario {
 public:
  Scenario(Mishap mishap, bool stitch) : mishap_(mishap), stitch_(stitch) {}

  // Returns whether the run got as far as that call.
  bool run(long unlucky_call) {
    open_heap();
    arm(unlucky_call);
    grow_and_stitch();
    change_streams();
    reach_the_limit();
    // The pinned heaps are the whole process's, and would keep a lost device's fences for ever.
    if (mishap_ != Mishap::ContextIsLost) copy_and_fill();
    empty_the_heap();

    use_every_kind_of_memory();
    attempt("close", [&] {
      close_heap(*heap_);
      live_.clear();
    });
    open_heap();
    use_every_kind_of_memory();
    heap_.reset();

    const bool reached = driver_.fail_call(0) == 0;
    let_the_other_process_end();
    if (!lost(reached)) check_nothing_is_left();
    return reached;
  }

  [[nodiscard]] const std::string& first_failed_step() const { return first_failed_step_; }

 private:
  void arm(long call) {
    switch (mishap_) {
      case Mishap::CallFails:
        driver_.fail_call(call);
        break;
      case Mishap::DriverRunsShort:
        driver_.before_call(call, [] { throw OutOfMemory(kRanShort); });
        break;
      case Mishap::MemoryIsTaken:
        driver_.before_call(call, [&] {
          const std::size_t all = driver_.memory().free_bytes();
          const Address address = driver_.memory().allocate_segment(all).value();
          of_other_process_ = {address, address + all};
        });
        break;
      case Mishap::ContextIsLost:
        driver_.lose_context_at_call(call);
    }
  }

  [[nodiscard]] const char* expected_words() const {
    constexpr std::array kWords{kFailed, kRanShort, "stop other users of the device",
                                "The host driver lost its context on request."};
    return kWords.at(static_cast<std::size_t>(mishap_));
  }

  [[nodiscard]] bool lost(bool reached) const {
    return reached && mishap_ == Mishap::ContextIsLost;
  }

  void let_the_other_process_end() {
    if (of_other_process_)
      driver_.memory().free_segment(*std::exchange(of_other_process_, std::nullopt));
  }

  void open_heap() {
    heap_ = runtime().create_heap(driver_, {.limit = 32 * MiB, .stitch = stitch_});
    live_.clear();
  }

  void grow_and_stitch() {
    allocate("grow", {100});
    allocate("grow", {300 * KiB});
    free(stitch());
    attempt("trim", [&] { trim(*heap_); });
  }

  Address stitch() {
    std::array<Address, 4> blocks{};
    for (Address& block : blocks) block = allocate("grow", {4 * MiB});
    free(blocks[0]);
    free(blocks[2]);
    return allocate("stitch", {7 * MiB});
  }

  void change_streams() {
    std::optional<OwnedStream> owned;
    attempt("make a stream", [&] { owned.emplace(*heap_); });
    if (!owned) return;
    const StreamRef borrowed{driver_.queues().create()};

    // Whichever fence is lost, these blocks must not be reused before the stream has read them.
    const Address own = allocate("change streams", {4 * MiB, owned->ref()});
    const Address moved = allocate("change streams", {4 * MiB, borrowed});
    attempt("name a stream", [&] { heap_->used_on(moved, owned->ref()); });
    Latch latch(driver_, owned->ref());
    // A heap that is short of memory waits for its streams.
    if (mishap_ == Mishap::DriverRunsShort || mishap_ == Mishap::MemoryIsTaken) latch.release();
    for (const Address address : {own, moved}) {
      if (address == 0) continue;
      queue(driver_, owned->ref(), [block = live_.at(address)] { CHECK(block.intact()); });
      free(address);
    }
    free(allocate("change streams", {4 * MiB, borrowed}));
    free(allocate("change streams", {3 * MiB, kAnyStream}));
    owned.reset();
    driver_.queues().destroy(borrowed.handle);
    free(allocate("change streams", {4 * MiB}));
    latch.release();
    wait_for_all_streams(driver_);
  }

  void reach_the_limit() {
    free(allocate("reach the limit", {22 * MiB}));
    const Span range = commit_a_range();
    if (range.size() == 0) return;
    attempt("release pages",
            [&] { release_private(*heap_, {range.begin, range.begin + 4 * MiB}); });
    attempt("unreserve a range", [&] { unreserve_private(*heap_, range); });
  }

  Span commit_a_range() {
    Span range;
    attempt("reserve a range", [&] { range = reserve_private(*heap_, 6 * MiB); });
    if (range.size() > 0) attempt("commit pages", [&] { commit_private(*heap_, range, kGranule); });
    return range;
  }

  void copy_and_fill() {
    constexpr std::size_t kInFiveChunks = MiB + 1;
    const Address address = allocate("grow", {kInFiveChunks});
    const DeviceRows block{driver_, {address, kInFiveChunks}};
    Content& content = live_.at(address);
    const auto overwrite = [&](const char* step, const std::function<void(std::uint8_t)>& call) {
      attempt(step, [&] {
        content.mark = ++last_mark_;
        const Rollback settle([&] { wait_for_all_streams(driver_); });
        Rollback undefined_after_an_error([&] {
          wait_for_all_streams(driver_);
          content.write();
        });
        call(content.mark);
        undefined_after_an_error.dismiss();
      });
    };
    const auto download_to = [&](const char* step, Address host) {
      attempt(step, [&] { download(host, block, kDefaultStream); });
      CHECK(Content{host, kInFiveChunks, content.mark}.intact());
    };

    overwrite("fill", [&](std::uint8_t mark) { fill(block, mark, kDefaultStream); });
    PinnedHeap& pinned_blocks = runtime().pinned_heap(DriverKind::Host);
    Address pinned = 0;
    attempt("pin", [&] { pinned = pinned_blocks.allocate(kInFiveChunks, &driver_); });
    download_to("download to pinned", pinned);
    overwrite("upload from pinned", [&](std::uint8_t mark) {
      std::memset(pointer_to(pinned), mark, kInFiveChunks);
      upload(block, pinned, kDefaultStream);
    });
    CHECK(pinned_blocks.free(pinned));
    attempt("unpin", [&] { pinned_blocks.trim(); });

    // Last, because their number of calls depends on the stream's pace, and shifts all that follow.
    std::vector<std::uint8_t> pageable(kInFiveChunks);
    overwrite("upload in chunks", [&](std::uint8_t mark) {
      std::memset(pageable.data(), mark, pageable.size());
      upload_staged(driver_, block.rows, address_of(pageable.data()), kDefaultStream);
    });
    overwrite("fill", [&](std::uint8_t mark) { fill(block, mark, kDefaultStream); });
    download_to("download in chunks", address_of(pageable.data()));
    attempt("unpin", [&] { runtime().staging_heap(DriverKind::Host).trim(); });
  }

  void empty_the_heap() {
    while (!live_.empty()) free(live_.begin()->first);
    if (!attempt("trim", [&] { trim(*heap_); }) || driver_.queues().abandoned()) return;
    CHECK(heap_->stats().held_bytes == 0);
    CHECK((heap_->stats().stitched_allocations > 0) == stitch_);
    CHECK(driver_.inventory().pages == 0);
  }

  void use_every_kind_of_memory() {
    allocate("grow", {100});
    stitch();
    commit_a_range();
  }

  void check_nothing_is_left() {
    const HostMemory::Inventory left = driver_.inventory();
    CHECK(left.pages == 0);
    CHECK(left.mappings == 0);
    CHECK(left.reservations == 0);
    CHECK(left.segments == 0);
    CHECK(left.pinned == 0);
    CHECK(driver_.queues().count() == 0);
  }

  // Unless the context is lost, a mishap passes, and so a second try must succeed.
  bool attempt(const std::string& step, const std::function<void()>& call) {
    CAPTURE(step);
    bool succeeded = true;
    try {
      call();
    } catch (const Error& error) {
      CHECK_MESSAGE(std::string(error.what()).find(expected_words()) != std::string::npos,
                    std::string(error.what()));
      if (first_failed_step_.empty()) first_failed_step_ = step;
      succeeded = mishap_ != Mishap::ContextIsLost;
      check_heap();
      let_the_other_process_end();
      if (succeeded) call();
    }
    check_heap();
    return succeeded;
  }

  // Zero if the context is lost.
  Address allocate(const std::string& step, const Request& request) {
    Address address = 0;
    attempt(step, [&] {
      address = heap_->allocate(request);
      (live_[address] = {address, request.nbytes, ++last_mark_}).write();
    });
    return address;
  }

  void free(Address address) {
    heap_->free(address);
    live_.erase(address);
    check_heap();
  }

  void check_heap() {
    if (heap_->closed()) return;
    REQUIRE_NOTHROW(validate(*heap_));
    CHECK(heap_->stats().live_blocks == live_.size());
    for (const auto& [address, block] : live_) CHECK(block.intact());
  }

  Mishap mishap_;
  bool stitch_;
  HostDriver& driver_ = new_device();
  std::shared_ptr<Heap> heap_;
  std::map<Address, Content> live_;
  std::uint8_t last_mark_ = 0;
  std::optional<Span> of_other_process_;
  std::string first_failed_step_;
};

// The run proves little unless errors come out of `hard_steps`.
void at_every_call(Mishap mishap, std::initializer_list<std::string> hard_steps) {
  const bool stitch = either_stitch_mode();
  for (PinnedHeap* heap :
       {&runtime().pinned_heap(DriverKind::Host), &runtime().staging_heap(DriverKind::Host)}) {
    heap->trim();
  }
  std::set<std::string> failed_steps;
  for (long unlucky_call = 1;; ++unlucky_call) {
    CAPTURE(unlucky_call);
    Scenario scenario(mishap, stitch);
    if (!scenario.run(unlucky_call)) break;
    failed_steps.insert(scenario.first_failed_step());
  }
  for (const std::string& step : hard_steps) {
    CHECK_MESSAGE(failed_steps.contains(step), "No error came out of this step: ", step);
  }
}

TEST_CASE("whichever driver call fails, live data stays intact and nothing leaks") {
  at_every_call(Mishap::CallFails,
                {"grow", "stitch", "trim", "change streams", "reach the limit", "commit pages",
                 "release pages", "unreserve a range", "upload in chunks", "fill",
                 "download in chunks", "pin", "upload from pinned", "unpin", "close"});
}

TEST_CASE("whichever driver call runs short, live data stays intact and nothing leaks") {
  at_every_call(Mishap::DriverRunsShort, {"trim", "commit pages", "download in chunks"});
}

TEST_CASE("whenever another process takes the memory, live data stays intact and nothing leaks") {
  at_every_call(Mishap::MemoryIsTaken, {"grow", "reach the limit", "commit pages"});
}

TEST_CASE("whenever the context is lost, calls say so, and frees and destructors still end") {
  at_every_call(Mishap::ContextIsLost, {"grow", "stitch", "trim", "change streams", "close"});
}

// Every call from the `first` on fails, until `fail_call(0)`.
void refuse_calls(HostDriver& driver, long first) {
  driver.before_call(first, [&driver] {
    refuse_calls(driver, 1);
    throw Error(kFailed);
  });
}

TEST_CASE("what the driver refuses for a while goes back with a later trim") {
  const bool stitch = either_stitch_mode();
  HostDriver& driver = new_device();
  const auto heap = runtime().create_heap(driver, {.stitch = stitch});
  int refused_trims = 0;
  for (long first = 1;; ++first) {
    CAPTURE(first);
    const std::array blocks = leave_two_holes(*heap);
    allocate_and_free(*heap, {8 * MiB});
    for (const Address block : blocks) heap->free(block);
    refuse_calls(driver, first);
    try {
      trim(*heap);
      driver.fail_call(0);
      break;
    } catch (const Error&) {
      ++refused_trims;
    }
    driver.fail_call(0);
    validate(*heap);
    trim(*heap);
    CHECK(taken_from(driver) == 0);
    CHECK(driver.inventory().reservations == (stitch ? 1 : 0));
  }
  CHECK(taken_from(driver) == 0);
  CHECK(refused_trims > 4);
}

}  // namespace
}  // namespace gpuheap::testing
