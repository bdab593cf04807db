#include "check/unpooled.hpp"

#include <list>

#include "base/error.hpp"
#include "check/padded_blocks.hpp"
#include "driver/known_captures.hpp"
#include "heap/allocation_hook.hpp"
#include "runtime/runtime.hpp"

namespace gpuheap::check {
namespace {

// compute-sanitizer knows the bounds of what cuMemAlloc has returned, to the byte.
struct Segments {
  static std::optional<Address> take(Driver& driver, std::size_t nbytes) {
    return driver.memory().allocate_segment(size_for(driver, nbytes));
  }
  static void give_back(Driver& driver, Span block) {
    driver.memory().free_segment({block.begin, block.begin + size_for(driver, block.size())});
  }
  static std::size_t size_for(const Driver& driver, std::size_t nbytes) {
    return kind_of(driver) == DriverKind::Cuda ? nbytes : round_up(nbytes, kGranule);
  }
};

// cuMemAlloc gives a freed address to the very next block, which makes a stale pointer valid.
class NewAddresses {
 public:
  std::optional<Address> take(Driver& driver, std::size_t nbytes) {
    unreserve_oldest(driver);
    const std::size_t size = round_up(nbytes, kGranule);
    const std::optional<Page> page = driver.memory().create_page(size);
    if (!page) return std::nullopt;
    Rollback release([&] { driver.memory().release_page(*page); });
    const Address begin = driver.memory().reserve(size);
    Rollback unreserve([&] { driver.memory().unreserve({begin, begin + size}); });
    driver.memory().map(begin, {&*page, 1});
    release.dismiss();
    unreserve.dismiss();
    const std::lock_guard guard(lock_);
    backings_.emplace(begin, Backing{.page = *page, .mapped = true});
    return begin;
  }

  // After a failure, another call goes on where this one stopped.
  void give_back(Driver& driver, Span block) {
    const std::lock_guard guard(lock_);
    auto& [page, mapped] = backings_.at(block.begin);
    const Span addresses{block.begin, block.begin + page.size};
    if (mapped) driver.memory().unmap(addresses);
    mapped = false;
    driver.memory().release_page(page);
    backings_.erase(block.begin);
    vacant_[&driver].push_back(addresses);
  }

 private:
  struct Backing {
    Page page;
    bool mapped;
  };

  void unreserve_oldest(Driver& driver) {
    constexpr std::size_t kMostVacant = 4096;  // Addresses run out too.
    const std::lock_guard guard(lock_);
    for (std::deque<Span>& vacant = vacant_[&driver]; vacant.size() > kMostVacant;) {
      driver.memory().unreserve(vacant.front());
      vacant.pop_front();
    }
  }

  SpinLock lock_;
  std::map<Address, Backing> backings_;
  std::map<Driver*, std::deque<Span>> vacant_;
};

template <class Source>
class Unpooled final : public AllocationHook {
 public:
  Address allocate(Heap& heap, const Request& request) override {
    Driver& driver = heap.driver();
    // Freeing the block again would wait for the device, which no capture survives.
    if (driver.captures().any_open() ||
        driver.streams().capture_id(request.stream.handle) != kNoCapture) {
      return 0;
    }
    const std::optional<Address> begin = source_.take(driver, request.nbytes);
    if (!begin) return 0;
    Rollback give_back([&] { source_.give_back(driver, {*begin, *begin + request.nbytes}); });
    Request growing = request;
    growing.effort = Effort::Wait;
    if (*begin % request.alignment != 0 || !take_padded(heap, growing, GuardMode::Outside, *begin))
      return 0;
    give_back.dismiss();
    return *begin;
  }

  void freed(Heap& heap, Span span, bool captured) noexcept override {
    Driver& driver = heap.driver();
    release_padded(heap, span.begin, Release::InOrder);
    if (captured) return;
    HostFunction::run_outside([this, &driver, span] {
      if (!driver.captures().any_open()) give_back_when_idle(driver, span);
    });
  }

  void passed_over(Heap& /*heap*/, Span /*block*/) noexcept override {}
  void used_on(Address /*address*/, Driver& /*device*/,
               const StreamRef& /*stream*/) noexcept override {}
  void refused_free(Address /*address*/, const Heap* /*heap*/) noexcept override {}
  void refused_access(Span /*span*/) noexcept override {}
  void yield(Heap& /*heap*/) noexcept override {}
  bool let_go(Heap& /*heap*/, bool /*may_wait*/) noexcept override { return true; }

 private:
  // A free cannot raise an error, so a block that the driver fails to take goes with the next one.
  void give_back_when_idle(Driver& driver, Span block) {
    std::list<Span> blocks{block};
    {
      const std::lock_guard guard(lock_);
      blocks.splice(blocks.end(), left_over_[&driver]);
    }
    Rollback leave_over([&] {
      const std::lock_guard guard(lock_);
      left_over_[&driver].splice(left_over_[&driver].end(), blocks);
    });
    const Waiting waiting;
    const std::unique_ptr<Fence> all_work = driver.captures().fence_device();
    if (all_work == nullptr) return;
    all_work->wait();
    for (; !blocks.empty(); blocks.pop_front()) source_.give_back(driver, blocks.front());
    leave_over.dismiss();
  }

  Source source_;
  SpinLock lock_;
  std::map<Driver*, std::list<Span>> left_over_;
};

template <class Source>
void start_with() {
  static constinit std::atomic<AllocationHook*> unpooled{nullptr};
  if (unpooled == nullptr) unpooled = new Unpooled<Source>;
  // A child has none of its parent's blocks, and may have its lock as another thread held it.
  runtime().forks().add({.in_child = [] { unpooled = new Unpooled<Source>; }});
  set_allocation_hooks([](const Driver& /*driver*/) { return unpooled.load(); });
}

}  // namespace

void set_unpooled_hooks(bool new_addresses) {
  new_addresses ? start_with<NewAddresses>() : start_with<Segments>();
}

}  // namespace gpuheap::check
