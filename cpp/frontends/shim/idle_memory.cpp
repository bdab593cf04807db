#include "frontends/shim/idle_memory.hpp"

#include <thread>

#include "base/threads.hpp"
#include "driver/context_changes.hpp"
#include "frontends/shim/gpu.hpp"
#include "heap/locked_heap.hpp"

namespace gpuheap::shim {
namespace {

std::atomic<bool> exiting{false};
std::atomic<int> watched_devices{0};
// The exit waits for this and not for the contexts, which a pause may keep for minutes.
std::mutex releasing;

}  // namespace

void IdleMemory::taken(std::size_t nbytes) {
  const std::lock_guard guard(mutex_);
  bytes_ -= std::min(bytes_, nbytes);
  unused_bytes_ = std::min(unused_bytes_, bytes_);
}

void IdleMemory::freed(std::size_t nbytes) {
  const std::lock_guard guard(mutex_);
  bytes_ += nbytes;
  if (bytes_ < kGranule || is_watched_) return;
  start_quiet_thread("gpuheap-idle", [this] { release_when_unused(); });
  is_watched_ = true;
  ++watched_devices;
}

void IdleMemory::release_if_crowding() {
  constexpr std::size_t kFreeForEachIdleByte = 4;
  std::unique_lock lock(mutex_);
  if (bytes_ < kGranule) return;
  const std::size_t held = gpu_.heap().stats().held_bytes;
  if (std::exchange(held_when_asked_, held) != held) {
    device_free_ = gpu_.driver.memory().free_bytes();
  }
  if (bytes_ <= device_free_ / kFreeForEachIdleByte) return;
  lock.unlock();
  release();
}

void IdleMemory::release() {
  gpu_.clearing.give_back_spares(gpu_.heap());
  LockedHeap heap(gpu_.heap());
  heap.catch_up(nullptr, Timeline::Reach::Device);
  Pools& pools = heap.memory().pools;
  pools.release_idle(heap.unlocker(), Pool::LibraryCaches::Keep);
  const std::size_t still_in_use = pools.sum([](const StreamCache& cache) {
    if (cache.stream.owner != Library::Buffers || cache.pool.keeps_memory()) return std::size_t{0};
    return cache.idle_bytes() - (cache.is_of_device() ? cache.free_bytes : 0);
  });
  heap.unlock();
  const std::lock_guard guard(mutex_);
  bytes_ = std::min(bytes_, still_in_use);
  unused_bytes_ = 0;
}

void IdleMemory::release_when_unused() {
  for (bool more = true; more;) {
    std::this_thread::sleep_for(kPeriod);
    const std::lock_guard context_stays(context_changes(gpu_.driver.device()));
    const std::lock_guard exit_waits(releasing);
    if (exiting) return;
    std::unique_lock lock(mutex_);
    if (unused_bytes_ >= kGranule) {
      lock.unlock();
      // Without a context, releasing would make one. Freeing a checked program's plain segment
      // would wait for the device.
      const bool can_release = gpu_.driver.contexts().has_primary() && gpu_.heap().stitching();
      if (can_release) ignoring_errors([&] { release(); });
      lock.lock();
      if (!can_release) bytes_ = 0;
    }
    unused_bytes_ = bytes_;
    held_when_asked_ = 0;  // Other processes take memory too.
    more = is_watched_ = bytes_ >= kGranule;
  }
  --watched_devices;
}

void IdleMemory::stop_at_exit() {
  std::atexit([] {
    exiting = true;
    if (forked_after_cuda) return;
    const std::lock_guard last_release_is_over(releasing);
  });
}

bool IdleMemory::exists_anywhere() { return watched_devices > 0; }

bool IdleMemory::process_is_exiting() { return exiting; }

}  // namespace gpuheap::shim
