#pragma once

#include <atomic>
#include <memory>

namespace gpuheap {

// A value that is made on first use and never destroyed. Declare it `static constinit`.
//
// An ordinary function-local static makes other threads wait for the one that initialises it. A
// child that is forked meanwhile lacks that thread, and waits forever. Here nobody waits: threads
// that come at once each make the value, and all use the first that is finished.
template <class Value>
class Lazy {
 public:
  // If `make` throws, the next call tries again.
  template <class Make>
  const Value& get(Make make) {
    const Value* known = value_.load(std::memory_order_acquire);
    if (known != nullptr) [[likely]] {
      return *known;
    }
    auto made = std::make_unique<const Value>(make());
    return value_.compare_exchange_strong(known, made.get()) ? *made.release() : *known;
  }

 private:
  std::atomic<const Value*> value_{nullptr};
};

}  // namespace gpuheap
