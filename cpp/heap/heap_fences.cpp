// The fences that a free records. Recording waits while the stream's queue is full, so it is done
// without the heap's lock.

#include "base/error.hpp"
#include "driver/fence_recorder.hpp"
#include "heap/heap.hpp"

namespace gpuheap {

// Fencing now keeps later work out of the block's wait. What fails here, the next poll does.
void Heap::fence_users(Lock& lock, const Block& parked) noexcept {
  struct User {
    Lane* lane;
    Driver* driver;
    StreamHandle stream;
    FenceRecorder::Lease lease;
    bool idle = false;
    std::unique_ptr<Fence> fence;
  };
  if (HostFunction::running()) return;
  std::vector<User> users;
  ignoring_errors([&] {
    for (Lane* lane : parked.used_on) {
      if (!Timeline::can_name(*lane)) continue;
      users.push_back({lane, lane->driver, lane->stream, lane->driver->recorder().lease_streams()});
    }
  });
  if (users.empty()) return;

  const Epoch epoch = allocator_->timeline.end_epoch();
  // PyTorch frees under locks of its own, and its allocator would keep the GIL for this call too.
  const bool keeps_gil = parked.library == Library::PyTorch;
  lock.unlock();
  std::optional<Waiting> waiting;
  if (!keeps_gil) waiting.emplace();
  for (User& user : users) {
    ignoring_errors([&] {
      user.idle = user.driver->captures().surely_idle(user.stream);
      if (!user.idle) user.fence = user.driver->streams().fence(user.stream);
    });
  }
  const std::lock_guard guard(lock_);
  if (allocator_ == nullptr) return;
  const std::vector<Lane*>& lanes = allocator_->timeline.lanes();
  for (User& user : users) {
    // The stream may have been forgotten meanwhile, and its lane retired.
    if (std::ranges::find(lanes, user.lane) == lanes.end() || !user.lane->lasts() ||
        user.lane->stream != user.stream) {
      continue;
    }
    if (user.idle) user.lane->passed = std::max(user.lane->passed, epoch);
    if (user.fence == nullptr) continue;
    ignoring_errors([&] { Timeline::add_fence(*user.lane, epoch, std::move(user.fence)); });
  }
}

// A separate context may be destroyed at any time, so only a thread that has it current may fence
// it. Like cudaFree, a free therefore covers the context that it is called under.
std::optional<std::unique_ptr<Fence>> Heap::fence_separate_context(Address freed) noexcept {
  std::optional<std::unique_ptr<Fence>> fence;
  ignoring_errors([&] {
    if (HostFunction::running() || driver_.streams().current_context() != Context::Separate) return;
    if (const std::lock_guard guard(lock_); find_live(freed) == nullptr) return;
    fence = nullptr;
    fence =
        driver_.captures().unless_open([&] { return driver_.streams().fence_separate_context(); });
  });
  return fence;
}

}  // namespace gpuheap
