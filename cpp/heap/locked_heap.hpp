#pragma once

#include <chrono>

#include "heap/heap.hpp"

namespace gpuheap {

// A heap while the calling thread has its lock.
//
// Nothing waits and no foreign code runs under that lock. So what comes up under it is put off
// until it is dropped: a fence's recording, news for the observer of held memory, and rows that did
// not fit the journal's ring. Other threads may do anything meanwhile, closing the heap included,
// so no pointer into the heap's records stays valid across a call that is marked "may unlock".
class LockedHeap {
 public:
  using Clock = std::chrono::steady_clock;
  using Reach = Timeline::Reach;

  explicit LockedHeap(Heap& heap) : LockedHeap(heap, std::unique_lock(heap.lock_)) {}
  LockedHeap(Heap& heap, std::unique_lock<HeapLock> lock) : heap_(heap), lock_(std::move(lock)) {}
  // For an allocation, which drops the GIL if it has to wait for the lock.
  LockedHeap(Heap& heap, const LateWaiting& scope);
  LockedHeap(const LockedHeap&) = delete;
  LockedHeap& operator=(const LockedHeap&) = delete;
  ~LockedHeap() { unlock(); }

  [[nodiscard]] Heap& heap() const { return heap_; }
  [[nodiscard]] HeapState& state() const { return heap_.state_; }
  [[nodiscard]] HeldChanges& held_changes() const { return *heap_.held_changes_; }
  // Throws if the heap is closed, or if another call is closing it.
  HeapMemory& memory() {
    if (!state().open() && !(is_closer_ && state().memory != nullptr)) [[unlikely]] {
      throw_closed();
    }
    return *state().memory;
  }
  [[nodiscard]] HeapMemory* memory_if_any() const { return state().memory.get(); }
  [[nodiscard]] Block* find_live(Address address) const;

  // Shuts other calls out until the result is destroyed, which must happen under the lock.
  [[nodiscard]] auto begin_closing() {
    state().closing = is_closer_ = true;
    return Rollback([this] { state().closing = is_closer_ = false; });
  }
  // An observer must hear of memory before it hears of a block in it, whichever thread took it.
  void hands_out_block() { hands_out_block_ = true; }

  void lock() { lock_.lock(); }
  void unlock() noexcept;
  // The lock is back afterwards, even if `step` throws.
  void unlocked(const auto& step) {
    unlock();
    const Rollback relock([&] { lock(); });
    assert_no_heap_lock();
    step();
  }
  // For a step of the pool's, which cannot go on if the heap was closed meanwhile.
  Unlocked unlocker();
  void pause(Backoff& backoff);  // May unlock.

  // Lets the fences that were asked for be recorded. May unlock, and returns whether it did.
  bool await_recorder();
  // `Pool::catch_up`, with the answers of the fences that it asks for. May unlock.
  void catch_up(const StreamState* taker, Reach reach);

  struct Wait {
    Epoch goal;
    Reach reach = Reach::Device;
    Clock::time_point deadline = Clock::time_point::max();
  };
  enum class Outcome : std::uint8_t { Done, NothingToWaitFor, TimedOut };
  // The one way to wait for streams: catches up with them until `done` holds. May unlock.
  Outcome wait_for_streams(const Wait& wait, const std::function<bool()>& done);

 private:
  Heap& heap_;
  std::unique_lock<HeapLock> lock_;
  bool is_closer_ = false;
  bool hands_out_block_ = false;
};

}  // namespace gpuheap
