#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include "base/calling_thread.hpp"
#include "base/error.hpp"
#include "base/spin_lock.hpp"
#include "pages/page_table.hpp"

namespace gpuheap {

// Hears of memory that a heap has taken from the driver or given back.
using HeldObserver = std::function<void(Segment memory, bool taken)>;

// An observer is foreign code, so changes are queued under the heap's lock and delivered without
// it. They arrive in order, and one at a time.
class HeldChanges {
 public:
  // These three are called under the heap's lock. There is one observer for the life of the heap.
  void set_observer(HeldObserver observer) {
    if (observer_) throw Error("The heap's held memory has an observer already.");
    observer_ = std::move(observer);
  }
  void add(Segment memory, bool taken) {
    if (!observer_) return;
    const std::lock_guard guard(lock_);
    queue_.emplace_back(memory, taken);
    undelivered_ = added_ = true;
  }
  bool take_added() { return std::exchange(added_, false); }

  // Returns once the observer has heard of every change so far, whichever thread has told it.
  void deliver() {
    if (undelivered_ && deliverer_ != this_threads_number()) deliver_queue();
  }

 private:
  [[gnu::noinline]] void deliver_queue() {
    assert_no_heap_lock();
    LateWaiting::begin();
    Backoff backoff;
    for (std::uint64_t nobody = 0; !deliverer_.compare_exchange_weak(nobody, this_threads_number());
         nobody = 0) {
      backoff.pause();
    }
    std::unique_lock lock(lock_);
    for (; !queue_.empty(); queue_.pop_front()) {
      const auto [memory, taken] = queue_.front();
      lock.unlock();
      ignoring_errors([&, memory = memory, taken = taken] { observer_(memory, taken); });
      lock.lock();
    }
    undelivered_ = false;
    deliverer_ = 0;
  }

  HeldObserver observer_;
  bool added_ = false;
  SpinLock lock_;
  std::deque<std::pair<Segment, bool>> queue_;
  std::atomic<bool> undelivered_{false};
  std::atomic<std::uint64_t> deliverer_{0};  // A thread's number.
};

}  // namespace gpuheap
