#include <pthread.h>

#include "base/error.hpp"
#include "check/session.hpp"
#include "driver/known_captures.hpp"

namespace gpuheap::check {
namespace {

// compute-sanitizer knows the bounds of what cuMemAlloc has returned, to the byte.
class Segments {
 public:
  static std::optional<Address> take(Driver& driver, std::size_t nbytes) {
    return driver.allocate_segment(size_for(driver, nbytes));
  }
  static void give_back(Driver& driver, Span block) {
    driver.free_segment({block.begin, block.begin + size_for(driver, block.size())});
  }

 private:
  static std::size_t size_for(const Driver& driver, std::size_t nbytes) {
    return kind_of(driver) == DriverKind::Cuda ? nbytes : round_up(nbytes, kGranule);
  }
};

// But cuMemAlloc gives a freed address to the very next block, which makes a stale pointer valid.
class NewAddresses {
 public:
  std::optional<Address> take(Driver& driver, std::size_t nbytes) {
    const std::size_t size = round_up(nbytes, kGranule);
    const std::optional<Page> page = driver.create_page(size);
    if (!page) return std::nullopt;
    Rollback release([&] { driver.release_page(*page); });
    const Address begin = driver.reserve(size);
    Rollback unreserve([&] { driver.unreserve({begin, begin + size}); });
    driver.map(begin, {&*page, 1});
    release.dismiss();
    unreserve.dismiss();
    const std::lock_guard guard(lock_);
    pages_.emplace(begin, *page);
    return begin;
  }

  void give_back(Driver& driver, Span block) {
    constexpr std::size_t kMostVacant = 4096;  // Addresses run out too.
    const std::lock_guard guard(lock_);
    const Page page = pages_.at(block.begin);
    const Span mapped{block.begin, block.begin + page.size};
    driver.unmap(mapped);
    pages_.erase(block.begin);
    std::deque<Span>& vacant = vacant_[&driver];
    vacant.push_back(mapped);
    driver.release_page(page);
    if (vacant.size() <= kMostVacant) return;
    const Span oldest = vacant.front();
    vacant.pop_front();
    driver.unreserve(oldest);
  }

 private:
  SpinLock lock_;
  std::map<Address, Page> pages_;
  std::map<Driver*, std::deque<Span>> vacant_;
};

template <class Source>
class Unpooled final : public Inspector {
 public:
  Address allocate(Heap& heap, const Request& request) override {
    Driver& driver = heap.driver();
    // Freeing the block again would wait for the device, which no capture survives.
    if (driver.captures().any_open() || driver.capture_id(request.stream.handle) != kNoCapture) {
      return 0;
    }
    const std::optional<Address> begin = source_.take(driver, request.nbytes);
    if (!begin) return 0;
    Rollback give_back([&] { source_.give_back(driver, {*begin, *begin + request.nbytes}); });
    Request growing = request;
    growing.effort = Effort::Wait;
    if (*begin % request.alignment != 0 || !heap.lend(growing, Housing::Outside, *begin)) return 0;
    give_back.dismiss();
    return *begin;
  }

  void freed(Heap& heap, Span span, bool captured) noexcept override {
    Driver& driver = heap.driver();
    heap.end_loan(span.begin, Ending::InOrder);
    if (captured) return;
    HostFunction::run_outside([this, &driver, span] {
      if (driver.captures().any_open()) return;
      const Waiting waiting;
      const std::unique_ptr<Fence> all_work = driver.fence_device();
      if (all_work == nullptr) return;
      all_work->wait();
      source_.give_back(driver, span);
    });
  }

  void passed_over(Span /*block*/) noexcept override {}
  void used_on(Address /*address*/, Driver& /*device*/,
               const StreamRef& /*stream*/) noexcept override {}
  void refused_free(Address /*address*/, const Heap* /*heap*/) noexcept override {}
  void refused_access(Span /*span*/) noexcept override {}
  void yield(Heap& /*heap*/) noexcept override {}
  bool let_go(Heap& /*heap*/, bool /*may_wait*/) noexcept override { return true; }

 private:
  Source source_;
};

template <class Source>
void start_with() {
  static std::atomic<Inspector*> unpooled{new Unpooled<Source>};
  // A child has none of its parent's blocks, and may have its lock as another thread held it.
  pthread_atfork(nullptr, nullptr, [] { unpooled = new Unpooled<Source>; });
  set_inspectors([](const Driver& /*driver*/) { return unpooled.load(); });
}

}  // namespace

void start_unpooled(bool new_addresses) {
  new_addresses ? start_with<NewAddresses>() : start_with<Segments>();
}

}  // namespace gpuheap::check
