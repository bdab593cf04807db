// What the heap does when memory is short, and the other calls that wait.

#include <utility>

#include "base/error.hpp"
#include "heap/heap.hpp"
#include "heap/pressure.hpp"

namespace gpuheap {
namespace {

// Runs `step` without the heap's lock, which is back afterwards even if `step` throws.
template <class Step>
void unlocked(std::unique_lock<SpinLock>& lock, Step step) {
  lock.unlock();
  const Rollback relock([&] { lock.lock(); });
  step();
}

// Polling, not blocking on one fence: any stream may be the first to free enough, and a stalled
// one must not hold up a request that another can satisfy.
void pause(std::unique_lock<SpinLock>& lock, Backoff& backoff) {
  HostFunction::check_none_is_stranded();
  unlocked(lock, [&] {
    const Waiting waiting;
    backoff.pause();
  });
}

bool graphs_hold_blocks(const Timeline& timeline) {
  return std::ranges::any_of(timeline.lanes(), [](const Lane* lane) {
    return lane->graph != nullptr && lane->references > 0 && lane->graph->graph_alive();
  });
}

// Freeing a plain segment waits for the device, which would invalidate a capture.
bool may_release(bool stitching, Driver& driver) {
  return stitching || !driver.captures().any_open();
}

[[noreturn]] void refuse_to_close() {
  throw Error("The heap cannot be closed while a stream captures a graph.");
}

}  // namespace

const Block* Heap::reuse_after_brief_wait(Lock& lock, const Request& request) {
  Request without_growth = request;
  without_growth.effort = Effort::Reuse;
  if (const Block* block = allocator_->allocate(without_growth)) return block;

  const Patience::Clock::time_point start = Patience::Clock::now();
  const auto waited = [&] { return Patience::Clock::now() - start; };
  const Patience::Clock::duration patience = patience_.for_request(allocator_->timeline, request);
  const Epoch goal = allocator_->timeline.now() - 1;
  for (Backoff backoff; waited() < patience && allocator_->timeline.in_flight(goal);) {
    LateWaiting::begin();
    pause(lock, backoff);
    if (const Block* block = open_allocator().allocate(without_growth)) {
      patience_.paid_off();
      return block;
    }
    if (patience_.for_request(allocator_->timeline, request).count() <= 0) break;
  }
  if (patience.count() > 0 && waited() >= patience) patience_.spent_in_vain(patience);
  return nullptr;
}

const Block* Heap::allocate_at_limit(Lock& lock, const Request& request) {
  if (request.effort == Effort::Reuse) return nullptr;
  const Block* block = nullptr;
  const bool needs_new_pages = !stitching_;
  relieve(lock, request, needs_new_pages, [&] {
    block = open_allocator().allocate(request);
    return block != nullptr;
  });
  return block;
}

bool Heap::relieve(Lock& lock, const Request& request, bool needs_new_pages,
                   const Attempt& attempt) {
  LateWaiting::begin();
  const auto could_fit = [&] { return open_allocator().ledger.could_fit(request); };
  const auto retry = [&] {
    return could_fit() && retry_as_streams_pass(lock, needs_new_pages, attempt);
  };
  if (retry()) return true;
  if (could_fit() && allocator_->named.count() > 0) {
    const Lane& lane = *allocator_->timeline.target(request.stream, request.library).lane;
    if (allocator_->named.open_all(lane, request.nbytes) && retry()) return true;
  }
  if (request.effort != Effort::Pressure) return false;
  for (const PressureCallback& callback : pressure_callbacks()) {
    unlocked(lock, [&] { run_pressure_callback(callback, *this, request.nbytes); });
    if (retry()) return true;
  }
  // The last resort of the library itself, which it would not take for any other.
  return could_fit() && !driver_.captures().any_open() &&
         allocator_->named.let_go(request.library, 0) && retry();
}

// Stitching uses idle pages where they are, so giving them back is the last resort unless the
// attempt can only use new ones.
bool Heap::retry_as_streams_pass(Lock& lock, bool needs_new_pages, const Attempt& attempt) {
  const Epoch goal = open_allocator().timeline.now();
  for (Backoff backoff;; pause(lock, backoff)) {
    if (attempt()) return true;
    allocator_->catch_up(nullptr);
    const bool last_turn = !allocator_->timeline.in_flight(goal);
    if (last_turn || needs_new_pages) {
      release_idle_memory(lock);
      if (attempt()) return true;
    }
    // Segments that another thread is giving back are room to come, and so may its promise be.
    const bool promised_away = promised_to_ != 0 && promised_to_ != this_threads_number();
    if (last_turn && allocator_->detached_bytes == 0 && !promised_away) return false;
  }
}

void Heap::release_idle_memory(Lock& lock) {
  Allocator& allocator = open_allocator();
  allocator.settle();
  Lane& settled = allocator.timeline.device_lane();
  if (stitching_) {
    allocator.views.drop_unused();
    allocator.backing.release_pages(settled);
  }
  allocator.leftovers.retry();
  if (stitching_ || !may_release(stitching_, driver_)) return;

  const std::vector<Region> segments = allocator.backing.detach_segments(settled);
  if (segments.empty()) return;
  for (const Region& segment : segments) allocator.detached_bytes += segment.span.size();
  std::set<Span> refused;
  std::exception_ptr failure;
  unlocked(lock, [&] {
    const Waiting waiting;
    for (const Region& segment : segments) {
      try {
        const bool freed = driver_.captures().unless_open([&] {
          driver_.memory().free_segment(segment.span);
          return true;
        });
        if (!freed) refused.insert(segment.span);
      } catch (const Error&) {
        refused.insert(segment.span);
        failure = std::current_exception();
      }
    }
  });
  if (allocator_ == nullptr) throw_closed();
  for (const Region& segment : segments) {
    allocator.detached_bytes -= segment.span.size();
    if (refused.contains(segment.span)) {
      allocator.backing.reattach(segment, settled);
    } else {
      allocator.ledger.gave_back(segment.span, segment.arena);
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void Heap::trim() {
  HostFunction::forbid("trim a heap");
  if (AllocationHook* hook = allocation_hook(driver_)) hook->yield(*this);
  Lock lock(lock_);
  wait_for_freed_blocks(lock);
  release_idle_memory(lock);
  allocator_->leftovers.require_none();
}

void Heap::wait_for_freed_blocks(Lock& lock) {
  const Epoch goal = open_allocator().timeline.now();
  for (Backoff backoff;; pause(lock, backoff)) {
    open_allocator().catch_up(nullptr);
    if (!allocator_->timeline.in_flight(goal)) return;
  }
}

void Heap::empty_cache(Library library, bool last_resort) {
  // The libraries cut smaller blocks from shared segments, and free none in which a block is left.
  constexpr std::size_t kSegmentOfItsOwn = 10 * MiB;
  HostFunction::forbid("trim a heap");
  if (idle_bytes() < kGranule) return;
  {
    Lock lock(lock_);
    // With nothing to call cudaFree for, the library would not wait. A checker hides what it has.
    if (open_allocator().idle_bytes_of(library) < kGranule && !last_resort && loans_ == nullptr) {
      allocator_->catch_up(nullptr);
      return release_idle_memory(lock);
    }
    Timeline& timeline = allocator_->timeline;
    timeline.device_lane().last_free = timeline.now();
    wait_for_freed_blocks(lock);
    const bool keeps_small = !last_resort && allocator_->ledger.stats().of(library).live_bytes > 0;
    if (!driver_.captures().any_open()) {
      allocator_->named.let_go(library, keeps_small ? kSegmentOfItsOwn : 0);
    }
  }
  trim();
}

void Heap::hold_back_frees() {
  constexpr std::size_t kWorthAWait = 64 * MiB;
  // Another library's stream callback may be the caller, and then the device never gets there.
  constexpr std::chrono::seconds kLongestWait{5};
  if (HostFunction::running()) return;
  const Patience::Clock::time_point deadline = Patience::Clock::now() + kLongestWait;
  Lock lock(lock_);
  const Epoch goal = open_allocator().timeline.now();
  const auto hoarding = [&] {
    return open_allocator().timeline.device_lane().parked_bytes >= kWorthAWait;
  };
  for (Backoff backoff; hoarding() && Patience::Clock::now() < deadline; pause(lock, backoff)) {
    allocator_->catch_up(nullptr);
    if (!allocator_->timeline.in_flight(goal)) return;
  }
}

std::size_t Heap::promise_room(const Request& request) {
  Lock lock(lock_);
  for (Backoff backoff; promised_to_ != 0 && promised_to_ != this_threads_number();) {
    pause(lock, backoff);
  }
  Ledger& ledger = open_allocator().ledger;
  ledger.set_promised(0);
  const std::size_t granted =
      std::min(request.nbytes, ledger.room_under_limits(allocator_->whole_ceiling(request)));
  ledger.set_promised(granted);
  promised_to_ = this_threads_number();
  return granted;
}

void Heap::end_promise() noexcept {
  const std::lock_guard guard(lock_);
  if (promised_to_ != this_threads_number() || allocator_ == nullptr) return;
  promised_to_ = 0;
  allocator_->ledger.set_promised(0);
}

// Blocks that are still live may have work queued on them, like freed ones.
bool Heap::streams_are_done(Epoch goal) {
  Timeline& timeline = allocator_->timeline;
  for (Lane* lane : timeline.lanes()) {
    if (lane->named_by_graphs) allocator_->named.let_go(lane->owner, 0);
    const bool in_use = lane->kind == StreamKind::Device && !allocator_->private_ranges.empty();
    if (lane->kind == StreamKind::Contexts) continue;
    if (in_use || lane->references > 0) lane->last_free = std::max(lane->last_free, goal);
  }
  timeline.poll(nullptr, Timeline::Reach::Device);
  return std::ranges::all_of(timeline.lanes(), [&](const Lane* lane) {
    if (lane->kind == StreamKind::Contexts) return lane->fences.empty();
    return lane->kind == StreamKind::Graph || Timeline::horizon(*lane) >= lane->last_free;
  });
}

bool Heap::try_close() {
  AllocationHook* hook = allocation_hook(driver_);
  if (hook != nullptr && !hook->let_go(*this, /*may_wait=*/false)) return false;
  Lock lock(lock_);
  if (allocator_ == nullptr) return true;
  abandoned_at_ = std::min(abandoned_at_, allocator_->timeline.now());
  const auto unused = [&] {
    return streams_are_done(abandoned_at_) && !graphs_hold_blocks(allocator_->timeline) &&
           may_release(stitching_, driver_);
  };
  if (closing_ || HostFunction::running() || !trying_twice(unused)) return false;
  release_everything(lock);
  return true;
}

void Heap::wait_for_users(Lock& lock) {
  Timeline& timeline = allocator_->timeline;
  const Epoch goal = timeline.now();
  // A graph may have been launched on any stream.
  if (graphs_hold_blocks(timeline)) timeline.device_lane().last_free = goal;
  for (Backoff backoff; !streams_are_done(goal); pause(lock, backoff)) {
    if (!timeline.in_flight(goal) && driver_.captures().any_open()) refuse_to_close();
  }
}

void Heap::close() {
  HostFunction::forbid("close a heap");
  Lock lock(lock_);
  for (Backoff backoff; closing_;) pause(lock, backoff);
  if (allocator_ == nullptr || retired_) return;
  closing_ = true;
  const Rollback reopen([&] { closing_ = false; });
  const bool was_claimed = claims_ > 0;
  for (Backoff backoff; inspected_allocations_ > 0;) pause(lock, backoff);
  wait_for_users(lock);
  // As late as can be, since it forgets the blocks even if the closing is refused.
  if (AllocationHook* hook = allocation_hook(driver_); hook && may_release(stitching_, driver_)) {
    unlocked(lock, [&] { hook->let_go(*this, /*may_wait=*/true); });
  }
  // A claim that ended meanwhile may have queued work after that wait began.
  if (was_claimed && claims_ == 0) wait_for_users(lock);
  if (!may_release(stitching_, driver_)) refuse_to_close();
  if (claims_ == 0) return release_everything(lock);
  retired_ = true;
}

void Heap::release_everything(Lock& lock) {
  if (journal::active()) journal::heap_closed(id_);
  final_stats_ = allocator_->ledger.stats();
  final_stats_.live_bytes = final_stats_.held_bytes = final_stats_.live_blocks = 0;
  for (LibraryStats& own : final_stats_.libraries) own.live_bytes = 0;
  unlocked(lock, [allocator = std::move(allocator_)] {
    const Waiting waiting;
    for (const Span range : allocator->private_ranges) allocator->pages.release_range(range);
    allocator->backing.release_all();
    allocator->leftovers.retry();
    allocator->leftovers.require_none();
  });
}

void Heap::wait_for_device(Lock& lock) {
  const Epoch goal = open_allocator().timeline.now();
  for (Backoff backoff;; pause(lock, backoff)) {
    Timeline& timeline = open_allocator().timeline;
    Lane& device = timeline.device_lane();
    device.last_free = std::max(device.last_free, goal);
    timeline.poll(nullptr, Timeline::Reach::Device);
    if (device.passed >= goal) return;
    if (device.fences.empty()) throw Error("The device cannot be waited for during a capture.");
  }
}

}  // namespace gpuheap
