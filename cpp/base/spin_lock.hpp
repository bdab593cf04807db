#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "base/calling_thread.hpp"

namespace gpuheap {

// Waits ever more patiently for something that offers no notification.
class Backoff {
 public:
  void pause() {
    assert_no_heap_lock();
    pause_for_lock();
  }

  // A lock may be taken under a heap's, since its holder never waits.
  void pause_for_lock() {
    if (++pauses_ <= kYields) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(std::min(pauses_, kLongestNap)));
    }
  }

 private:
  static constexpr long kYields = 50;
  static constexpr long kLongestNap = 500;
  long pauses_ = 0;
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
    for (;; backoff.pause_for_lock()) {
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

// The lock of a heap, under which nothing waits and no foreign code runs.
class HeapLock {
 public:
  void lock() {
    lock_.lock();
    count_heap_locks(1);
  }
  bool try_lock() {
    const bool locked = lock_.try_lock();
    if (locked) count_heap_locks(1);
    return locked;
  }
  void unlock() {
    count_heap_locks(-1);
    lock_.unlock();
  }
  // In a forked child, where the thread that held the lock does not exist.
  void abandon() { lock_.unlock(); }

 private:
  SpinLock lock_;
};

}  // namespace gpuheap
