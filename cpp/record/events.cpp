#include "record/events.hpp"

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/calling_thread.hpp"
#include "base/error.hpp"
#include "base/spin_lock.hpp"
#include "record/journal.hpp"

namespace gpuheap {

std::atomic<int> observers{0};
std::atomic<bool> subscribers_exist{false};

namespace {

struct Subscription {
  explicit Subscription(Subscriber function) : call(std::move(function)) {}

  Subscriber call;
  SubscriptionId id = 0;
  std::atomic<bool> ended{false};
  std::atomic<int> running{0};
};

// Replaced whole at each change, so that publishing holds the lock only to take a reference.
using List = std::vector<std::shared_ptr<Subscription>>;

struct Subscriptions {
  SpinLock lock;
  std::shared_ptr<const List> list = std::make_shared<List>();
  SubscriptionId last_id = 0;
};

Subscriptions& subscriptions = *new Subscriptions;  // Blocks are freed until the very end.
thread_local const Subscription* running_here = nullptr;

void restart_in_child() {
  for (const auto& each : *subscriptions.list) each->running = each.get() == running_here ? 1 : 0;
  subscriptions.lock.unlock();
}

// The old list is destroyed outside the lock, since a subscriber's destructor may do anything.
template <class Change>
void change_list(Change change) {
  std::shared_ptr<const List> before;
  const std::lock_guard guard(subscriptions.lock);
  auto after = std::make_shared<List>(*subscriptions.list);
  change(*after);
  subscribers_exist = !after->empty();
  observers += static_cast<int>(after->size()) - static_cast<int>(subscriptions.list->size());
  before = std::exchange(subscriptions.list, std::move(after));
}

std::optional<Op> op_of(const Event& event) {
  if (event.direction == Event::Direction::ToDevice) return Op::Upload;
  if (event.direction == Event::Direction::ToHost) return Op::Download;
  if (event.kind == Event::Kind::Copy) return Op::Copy;
  if (event.kind == Event::Kind::Fill) return Op::Fill;
  if (event.kind == Event::Kind::AllocPinned) return Op::AllocPinned;
  if (event.kind == Event::Kind::FreePinned) return Op::FreePinned;
  return std::nullopt;
}

void call(Subscription& subscription, const Event& event) {
  ++subscription.running;
  running_here = &subscription;
  try {
    if (!subscription.ended) subscription.call(event);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "gpuheap: a subscriber threw an exception: %s\n", error.what());
  } catch (...) {
    std::fputs("gpuheap: a subscriber threw an exception.\n", stderr);
  }
  running_here = nullptr;
  --subscription.running;
}

}  // namespace

SubscriptionId subscribe(Subscriber subscriber) {
  const auto added = std::make_shared<Subscription>(std::move(subscriber));
  change_list([&](List& list) {
    added->id = ++subscriptions.last_id;
    list.push_back(added);
  });
  return added->id;
}

bool unsubscribe(SubscriptionId id, RunningCalls running) {
  std::shared_ptr<Subscription> removed;
  change_list([&](List& list) {
    const auto found = std::ranges::find(list, id, &Subscription::id);
    if (found == list.end()) return;
    removed = *found;
    list.erase(found);
  });
  if (removed == nullptr) return false;
  removed->ended = true;
  if (running == RunningCalls::Await && running_here == nullptr) {
    const Waiting waiting;
    for (Backoff backoff; removed->running > 0;) backoff.pause();
  }
  return true;
}

void publish(const Event& event) noexcept {
  if (const std::optional<Op> op = op_of(event)) {
    journal::note({.address = event.address,
                   .nbytes = event.nbytes,
                   .stream = event.stream,
                   .device = static_cast<std::int16_t>(event.device),
                   .op = *op});
  }
  if (!subscribed() || running_here != nullptr) return;
  std::shared_ptr<const List> list;
  {
    const std::lock_guard guard(subscriptions.lock);
    list = subscriptions.list;
  }
  for (const auto& subscription : *list) call(*subscription, event);
}

ForkHandlers subscription_fork_handlers() {
  return {[] { subscriptions.lock.lock(); }, [] { subscriptions.lock.unlock(); }, restart_in_child};
}

}  // namespace gpuheap
