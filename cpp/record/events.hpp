#pragma once

// One stream of events for the whole process. Subscribers run in the thread that made the call,
// with no lock of gpuheap's held, so they may call anything.

#include <atomic>
#include <functional>
#include <memory>

#include "base/fork_handlers.hpp"
#include "base/library.hpp"
#include "base/units.hpp"

namespace gpuheap {

// A block is live during both its events, so two lives of one address never overlap in them.
struct Event {
  enum class Kind : std::uint8_t { Alloc, Free, Copy, Fill, AllocPinned, FreePinned };
  enum class Direction : std::uint8_t { None, ToDevice, ToHost, OnDevice };

  Kind kind = Kind::Alloc;
  Address address = 0;  // Of a copy: the end on the device, or the destination if both are.
  std::size_t nbytes = 0;
  int device = -1;
  std::uintptr_t stream = 0;
  const char* library = nullptr;  // Of a block on a device.
  Direction direction = Direction::None;
  Address other_end = 0;
};

using Subscriber = std::function<void(const Event&)>;
using SubscriptionId = std::uint64_t;

// Whether `unsubscribe` waits for calls that other threads have begun. It never does from inside a
// subscriber, where two threads could wait for each other.
enum class RunningCalls : std::uint8_t { Await, Leave };

SubscriptionId subscribe(Subscriber subscriber);
// False if there is no such subscription. The subscriber is destroyed after its last call.
bool unsubscribe(SubscriptionId id, RunningCalls running);

extern std::atomic<int> observers;  // Subscribers, and readers of the journal.
extern std::atomic<bool> subscribers_exist;

// The one branch that a call pays when nobody listens.
inline bool observed() { return observers.load(std::memory_order_relaxed) > 0; }
inline bool subscribed() { return subscribers_exist.load(std::memory_order_relaxed); }

// Subscribers hear nothing of what one of them does. The journal does; it hears of blocks on a
// device from their heap.
void publish(const Event& event) noexcept;

ForkHandlers subscription_fork_handlers();

}  // namespace gpuheap
