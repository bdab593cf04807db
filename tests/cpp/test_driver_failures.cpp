// Any call of the driver may fail. The heap must pass the error on, or do without the call, and be
// as good as before.

#include <set>

#include "support.hpp"

namespace gpuheap::testing {
namespace {

class Scenario {
 public:
  Scenario(HostDriver& driver, bool stitch)
      : driver_(driver), heap_(create_heap(driver, {.limit = 32 * MiB, .stitch = stitch})) {}

  // Returns whether the run got as far as the failing call.
  bool run(long failing_call) {
    driver_.fail_call(failing_call);
    grow_and_stitch();
    change_streams();
    reach_the_limit();
    const bool reached = driver_.fail_call(0) == 0;

    while (!live_.empty()) free(live_.begin()->first);
    heap_->trim();
    heap_->validate();
    CHECK(heap_->stats().held_bytes == 0);
    // Memory that the driver refused to take back is lost. No other failure may leak any.
    if (!failed_in_.starts_with("give back")) CHECK(taken_from(driver_) == taken_before_);
    CHECK((heap_->stats().stitched_allocations > 0) == heap_->stitching());
    return reached;
  }

  [[nodiscard]] const std::string& failed_in() const { return failed_in_; }

 private:
  void grow_and_stitch() {
    allocate("grow", {100});
    allocate("grow", {300 * KiB});
    std::array<Address, 4> blocks{};
    for (Address& block : blocks) block = allocate("grow", {4 * MiB});
    free(blocks[0]);
    free(blocks[2]);
    free(allocate("stitch", {7 * MiB}));
    attempt("give back by trimming", [&] { heap_->trim(); });
  }

  void change_streams() {
    std::optional<OwnedStream> owned;
    attempt("make a stream", [&] { owned.emplace(*heap_); });
    const StreamRef borrowed{driver_.streams().create()};

    // Whichever fence is lost, these blocks must not be reused before the stream has read them.
    const Address own = allocate("change streams", {4 * MiB, owned->ref()});
    const Address lent = allocate("change streams", {4 * MiB, borrowed});
    attempt("name a stream", [&] { heap_->used_on(lent, owned->ref()); });
    Latch latch(driver_, owned->ref());
    for (const Address address : {own, lent}) {
      queue(driver_, owned->ref(), [block = live_.at(address)] { CHECK(block.intact()); });
      free(address);
    }
    free(allocate("change streams", {4 * MiB, borrowed}));
    free(allocate("change streams", {3 * MiB, kAnyStream}));
    owned.reset();
    driver_.streams().destroy(borrowed.handle);
    free(allocate("change streams", {4 * MiB}));
    latch.release();
    wait_for_all_streams(driver_);
  }

  void reach_the_limit() {
    free(allocate("give back at the limit", {22 * MiB}));
    Span range;
    attempt("reserve a range", [&] { range = heap_->reserve_private(8 * MiB); });
    attempt("give back for a range", [&] { heap_->commit_private(range, kGranule); });
    attempt("give back a range", [&] { heap_->unreserve_private(range); });
  }

  // Only one call fails, so the second try must succeed.
  void attempt(const std::string& step, const std::function<void()>& call) {
    CAPTURE(step);
    try {
      call();
    } catch (const Error& error) {
      CHECK(std::string(error.what()) == "The host driver failed a call on request.");
      failed_in_ = step;
      check_heap();
      call();
    }
    check_heap();
  }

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
    REQUIRE_NOTHROW(heap_->validate());
    CHECK(heap_->stats().live_blocks == live_.size());
    for (const auto& [address, block] : live_) CHECK(block.intact());
  }

  HostDriver& driver_;
  std::size_t taken_before_ = taken_from(driver_);
  std::shared_ptr<Heap> heap_;
  std::map<Address, Content> live_;
  std::uint8_t last_mark_ = 0;
  std::string failed_in_;
};

TEST_CASE("whichever driver call fails, the heap stays valid and live data stays intact") {
  const bool stitch = either_stitch_mode();
  HostDriver& driver = new_device();
  std::set<std::string> failed_steps;
  for (long failing_call = 1;; ++failing_call) {
    CAPTURE(failing_call);
    Scenario scenario(driver, stitch);
    if (!scenario.run(failing_call)) break;
    failed_steps.insert(scenario.failed_in());
  }
  for (const std::string step : {"grow", "stitch", "give back by trimming", "change streams",
                                 "give back at the limit", "give back a range"}) {
    CHECK_MESSAGE(failed_steps.contains(step), "No error came out of this step: ", step);
  }
}

}  // namespace
}  // namespace gpuheap::testing
