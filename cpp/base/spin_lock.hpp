#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace gpuheap {

// Waits ever more patiently for something that offers no notification.
class Backoff {
 public:
  void pause() {
    if (++turns_ <= kYields) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(std::min(turns_, kLongestNap)));
    }
  }

 private:
  static constexpr long kYields = 50;
  static constexpr long kLongestNap = 500;
  long turns_ = 0;
};

// One atomic exchange to lock and a plain store to unlock. A mutex needs an atomic operation for
// both, which would double the cost of a warm allocation.
class SpinLock {
 public:
  void lock() {
    if (!try_lock()) [[unlikely]] {
      lock_contended();
    }
  }

  bool try_lock() { return !locked_.exchange(true, std::memory_order_acquire); }
  void unlock() { locked_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void lock_contended() {
    constexpr int kSpins = 200;
    Backoff backoff;
    for (;; backoff.pause()) {
      for (int spin = 0; spin < kSpins; ++spin) {
        if (!locked_.load(std::memory_order_relaxed) &&
            !locked_.exchange(true, std::memory_order_acquire)) {
          return;
        }
      }
    }
  }

  std::atomic<bool> locked_{false};
};

}  // namespace gpuheap
