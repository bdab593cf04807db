#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <utility>

namespace gpuheap::check {

// A mutex whose holder may come to wait for the very thread that wants it. The mutex is jammed once
// one holder has kept it for `kJam`, and from then on `lock_unless_jammed` does not wait.
class JamAwareMutex {
 public:
  static constexpr std::chrono::seconds kJam{15};

  void lock() {
    mutex_.lock();
    count_holder();
  }
  bool try_lock() { return mutex_.try_lock() && count_holder(); }
  void unlock() { mutex_.unlock(); }

  // Short waits are added up, so that the time for which the process is stopped does not count.
  bool lock_unless_jammed() {
    constexpr std::chrono::milliseconds kSlice{100};
    std::uint64_t holder = 0;
    for (std::chrono::milliseconds waited{0}; !has_jammed();) {
      if (mutex_.try_lock_until(std::chrono::system_clock::now() + kSlice)) return count_holder();
      const std::uint64_t now = holders_.load(std::memory_order_relaxed);
      waited = std::exchange(holder, now) == now ? waited + kSlice : kSlice;
      if (waited >= kJam) has_jammed_ = true;
    }
    return try_lock();
  }
  [[nodiscard]] bool has_jammed() const { return has_jammed_; }

 private:
  bool count_holder() {
    holders_.store(holders_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    return true;
  }

  std::timed_mutex mutex_;
  std::atomic<std::uint64_t> holders_{0};
  std::atomic<bool> has_jammed_{false};
};

}  // namespace gpuheap::check
