#include "heap/locked_heap.hpp"

#include "driver/fence_recorder.hpp"

namespace gpuheap {

LockedHeap::LockedHeap(Heap& heap, const LateWaiting& /*scope*/)
    : LockedHeap(heap, std::unique_lock(heap.lock_, std::try_to_lock)) {
  if (lock_.owns_lock()) return;
  LateWaiting::begin();
  lock();
}

Block* LockedHeap::find_live(Address address) const {
  Block* block = state().memory != nullptr ? state().memory->pool.find(address) : nullptr;
  return block != nullptr && block->live() ? block : nullptr;
}

void LockedHeap::unlock() noexcept {
  if (!lock_.owns_lock()) return;
  HeapMemory* memory = memory_if_any();
  FenceRecorder* recorder = memory != nullptr ? memory->timeline.take_busy_recorder() : nullptr;
  HeldChanges& changes = held_changes();
  const bool has_news = changes.take_added() || hands_out_block_;
  lock_.unlock();
  if (recorder != nullptr) recorder->await_briefly();
  if (has_news) changes.deliver();
  journal::wait_for_room();
}

Unlocked LockedHeap::unlocker() {
  return [this](const std::function<void()>& step) {
    unlocked(step);
    if (memory_if_any() == nullptr) throw_closed();
  };
}

void LockedHeap::pause(Backoff& backoff) {
  HostFunction::check_none_is_stranded();
  unlocked([&] {
    const Waiting waiting;
    backoff.pause();
  });
}

bool LockedHeap::await_recorder() {
  FenceRecorder* recorder = memory().timeline.take_busy_recorder();
  if (recorder != nullptr) unlocked([&] { recorder->await_briefly(); });
  return recorder != nullptr;
}

void LockedHeap::catch_up(const StreamState* taker, Reach reach) {
  // A parked block that an answer sets free may call for another fence.
  do {
    memory().pool.catch_up(taker, reach);
  } while (await_recorder() && memory().pool.catch_up(taker, Reach::None));
}

// It polls and blocks on no one fence: any stream may be the first to free enough, and a stalled
// one must not hold up a request that another can satisfy.
LockedHeap::Outcome LockedHeap::wait_for_streams(const Wait& wait,
                                                 const std::function<bool()>& done) {
  for (Backoff backoff;; pause(backoff)) {
    catch_up(nullptr, wait.reach);
    // This is asked first because `done` may learn of progress that comes too late for its answer.
    const bool in_flight = memory().timeline.in_flight(wait.goal);
    if (done()) return Outcome::Done;
    if (!in_flight) return Outcome::NothingToWaitFor;
    if (Clock::now() >= wait.deadline) return Outcome::TimedOut;
  }
}

}  // namespace gpuheap
