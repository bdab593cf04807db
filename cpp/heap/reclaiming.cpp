#include "heap/reclaiming.hpp"

#include "heap/inspecting.hpp"
#include "heap/pressure.hpp"
#include "heap/spill_hook.hpp"
#include "pages/drivers_room.hpp"

namespace gpuheap {
namespace {

using Attempt = std::function<bool()>;
using Clock = LockedHeap::Clock;
using Outcome = LockedHeap::Outcome;
using Reach = Timeline::Reach;

constexpr Clock::time_point kNoDeadline = Clock::time_point::max();

void release_idle_memory(LockedHeap& heap) {
  HeapMemory& memory = heap.memory();
  memory.pools.release_idle(heap.unlocker());
  memory.pages.pending().retry();
}

bool retry_as_streams_pass(LockedHeap& heap, PoolId pool, bool needs_new_memory,
                           Clock::time_point deadline, const Attempt& attempt) {
  const Epoch goal = heap.memory().timeline.now();
  const auto attempt_after_release = [&] {
    release_idle_memory(heap);
    return attempt();
  };
  const auto try_once = [&] { return attempt() || (needs_new_memory && attempt_after_release()); };
  heap.memory().pools.at(pool).extents().begin_wait(goal);
  const Rollback end_wait([&] {
    HeapMemory* memory = heap.memory_if_any();
    if (Pool* same = memory != nullptr ? memory->pools.find(pool) : nullptr)
      same->extents().end_wait();
  });
  if (attempt()) return true;
  for (Backoff backoff;; heap.pause(backoff)) {
    if (heap.wait_for_streams({goal, Reach::Device, deadline}, try_once) == Outcome::Done)
      return true;
    // Segments that another thread is giving back are room to come, and so may its promise be.
    const auto has_room_to_come = [&] {
      const HeapMemory& memory = heap.memory();
      return memory.pages.is_releasing_segments() ||
             (memory.promised_to != 0 && memory.promised_to != this_threads_number());
    };
    if (attempt_after_release()) return true;
    if (!has_room_to_come()) return false;
  }
}

std::unique_ptr<Fence> fence_destroyed_graphs(LockedHeap& heap) {
  return HostFunction::running() ? nullptr
                                 : heap.heap().driver().streams().fence_destroyed_graphs();
}

// A destroyed graph has its blocks until its last launch is done. In a capture no library waits.
void wait_for_graphs(LockedHeap& heap, Fence& destroyed_graphs, Clock::time_point deadline) {
  if (heap.heap().driver().captures().any_open()) deadline = Clock::now();
  bool passed = false;
  for (Backoff backoff;; heap.pause(backoff)) {
    heap.unlocked([&] { passed = destroyed_graphs.passed(); });
    if (passed || Clock::now() >= deadline) return;
  }
}

// False if the deadline came first.
bool wait_for_device(LockedHeap& heap, Clock::time_point deadline) {
  if (const auto graphs = fence_destroyed_graphs(heap)) wait_for_graphs(heap, *graphs, deadline);
  const LockedHeap::Wait wait{heap.memory().timeline.now(), Reach::Device, deadline};
  return heap.wait_for_streams(wait, [] { return false; }) != Outcome::TimedOut;
}

void trim_until(Heap& heap, Clock::time_point deadline) {
  if (AllocationHook* hook = allocation_hook(heap.driver())) hook->yield(heap);
  LockedHeap locked(heap);
  wait_for_device(locked, deadline);
  release_idle_memory(locked);
  locked.memory().pages.pending().require_none();
}

// A library waits for the device only if it frees a segment, and it frees none in which a block is
// left. Where it might not have waited, the device may be waiting for the caller's next step.
Clock::time_point deadline_for_emptying(std::size_t idle_bytes, bool has_live_blocks) {
  constexpr std::size_t kLargestSharedSegment = 20 * MiB;
  if (!has_live_blocks) return kNoDeadline;
  return Clock::now() + std::chrono::seconds(idle_bytes < kLargestSharedSegment ? 1 : 30);
}

// The libraries wait for the device when they are out of memory. cudaMalloc fails at once, and the
// streams may be waiting for its caller.
Clock::time_point deadline_for_failing(LockedHeap& heap, const Request& request) {
  if (request.library != Library::Cuda || request.stream.kind != StreamKind::Device)
    return kNoDeadline;
  const Stats& now = heap.memory().ledger.stats();
  const std::size_t idle = now.held_bytes - std::min(now.held_bytes, now.live_bytes);
  const std::size_t absent = now.paused_bytes + now.spilled_bytes;
  const bool has_hope =
      request.nbytes <= heap.heap().driver().memory().free_bytes() + idle + absent;
  return Clock::now() + std::chrono::seconds(has_hope ? 30 : 0);
}

}  // namespace

bool reclaim_until(LockedHeap& heap, const Request& request, bool needs_new_memory,
                   const Attempt& attempt) {
  LateWaiting::begin();
  const auto pool = [&]() -> Pool& { return heap.memory().pools.of(request); };
  const auto could_fit = [&] {
    return heap.memory().ledger.could_fit(request.nbytes) && pool().below_ceiling(request);
  };
  const bool may_spill =
      request.spilling != Spilling::Never && heap.memory().ledger.spill_size() > 0;
  // The streams may be waiting for the caller, who would not wait for them on a larger device.
  Clock::time_point deadline =
      may_spill ? Clock::now() + std::chrono::seconds(4) : deadline_for_failing(heap, request);
  const auto retry = [&] {
    return could_fit() &&
           retry_as_streams_pass(heap, request.pool, needs_new_memory, deadline, attempt);
  };
  const auto graph_blocks = [&]() -> GraphBlocks& { return pool().graph_blocks(); };
  const auto spill = [&] {
    return may_spill && pool().below_ceiling(request) &&
           spill_hook().make_room(heap, request, attempt);
  };
  const auto spill_or_do_without = [&] {
    if (!may_spill) return false;
    if (spill()) return true;
    deadline = deadline_for_failing(heap, request);
    const Rollback restore(
        [was = std::exchange(takes_drivers_room, true)] { takes_drivers_room = was; });
    return retry();
  };
  // A job that spills in every step cannot afford the other remedies each time.
  const bool is_routine =
      heap.memory().spill_state != nullptr && spill_hook().is_routine(heap.memory());
  const auto destroyed_graphs = fence_destroyed_graphs(heap);
  if ((is_routine && spill()) || retry()) return true;
  if (destroyed_graphs != nullptr && could_fit()) {
    wait_for_graphs(heap, *destroyed_graphs, deadline);
    if (retry()) return true;
  }
  if (could_fit() && graph_blocks().count() > 0) {
    const Timeline::Target target = pool().target_of(request);
    const StreamCache* cache = pool().caches().find(*target.stream);
    if (cache != nullptr && graph_blocks().open_all(*cache, request.nbytes) && retry()) return true;
    request.may_take_temporary = request.library == Library::CuPy;
    if (request.may_take_temporary && attempt()) return true;
  }
  if (request.effort != Effort::Pressure)
    return request.spilling == Spilling::Allowed && spill_or_do_without();
  for (const PressureCallback& callback : pressure_callbacks()) {
    heap.unlocked([&] { run_pressure_callback(callback, heap.heap(), request.nbytes); });
    if (retry()) return true;
  }
  if (spill_or_do_without()) return true;
  // This is the last resort of the library itself, which it would not take for any other library.
  return could_fit() && !heap.heap().driver().captures().any_open() &&
         heap.memory().pools.let_go_of_graph_blocks(request.library, 0) && retry();
}

void trim(Heap& heap) {
  HostFunction::forbid("trim a heap");
  trim_until(heap, kNoDeadline);
}

void trim_within(Heap& heap, Clock::duration patience) {
  HostFunction::forbid("trim a heap");
  trim_until(heap, Clock::now() + patience);
}

void trim_released(Heap& heap, PoolLabel label) {
  HostFunction::forbid("trim a heap");
  const auto is_chosen = [&](const Pool* pool) {
    return pool->is_released() && pool->options().label == label;
  };
  const auto idle_bytes = [&](const StreamCache& cache) {
    return is_chosen(&cache.pool) ? cache.idle_bytes() : 0;
  };
  LockedHeap locked(heap);
  if (const std::size_t idle = locked.memory().pools.sum(idle_bytes); idle >= kGranule) {
    wait_for_device(locked, deadline_for_emptying(idle, /*has_live_blocks=*/true));
  }
  locked.memory().pools.release_idle(locked.unlocker(), Pool::LibraryCaches::Release, is_chosen);
}

void empty_cache(Heap& heap, Library library, bool last_resort) {
  // The libraries cut smaller blocks from shared segments.
  constexpr std::size_t kSegmentOfItsOwn = 10 * MiB;
  HostFunction::forbid("trim a heap");
  if (usage(heap).idle_bytes < kGranule) return;
  LockedHeap locked(heap);
  const std::size_t idle_bytes = locked.memory().pools.idle_bytes_of(library);
  // With nothing to call cudaFree for, the library would not wait. A hook hides what it has.
  if (idle_bytes < kGranule && !last_resort && locked.memory().hook_state == nullptr) {
    locked.catch_up(nullptr, Reach::InsteadOfGrowth);
    return release_idle_memory(locked);
  }
  const bool keeps_some = !last_resort && locked.memory().ledger.stats().of(library).live_bytes > 0;
  const Clock::time_point deadline = deadline_for_emptying(idle_bytes, keeps_some);
  Timeline& timeline = locked.memory().timeline;
  timeline.device().last_free = timeline.now();
  if (wait_for_device(locked, deadline) && !heap.driver().captures().any_open()) {
    locked.memory().pools.let_go_of_graph_blocks(library, keeps_some ? kSegmentOfItsOwn : 0);
  }
  locked.unlock();
  trim_until(heap, deadline);
}

bool frees_pile_up(Heap& heap, Library library) {
  constexpr std::size_t kMuch = 64 * MiB;
  const Library owner = caches_by_stream(library) ? library : Library::Buffers;
  const LateWaiting waiting;
  LockedHeap locked(heap, waiting);
  const auto much_waits = [&] {
    return kMuch <= locked.memory().pools.sum([&](const StreamCache& cache) {
      return cache.stream.owner == owner && !cache.is_of_device() ? cache.parked_bytes : 0;
    });
  };
  if (much_waits()) locked.catch_up(nullptr, Reach::InsteadOfGrowth);
  return much_waits();
}

void hold_back_frees(Heap& heap) {
  constexpr std::size_t kWorthAWait = 64 * MiB;
  // Another library's stream callback may be the caller, and then the device never gets there.
  constexpr std::chrono::seconds kLongestWait{5};
  if (HostFunction::running()) return;
  LockedHeap locked(heap);
  const auto little_waits = [&] {
    return kWorthAWait > locked.memory().pools.sum([](const StreamCache& cache) {
      return &cache == &cache.pool.caches().device() ? cache.parked_bytes : 0;
    });
  };
  if (little_waits()) return;
  const Epoch goal = locked.memory().timeline.now();
  locked.wait_for_streams({goal, Reach::Device, Clock::now() + kLongestWait}, little_waits);
}

}  // namespace gpuheap
