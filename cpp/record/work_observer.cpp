#include "record/work_observer.hpp"

#include <atomic>
#include <mutex>
#include <set>
#include <utility>

#include "base/spin_lock.hpp"

namespace gpuheap {
namespace {

std::atomic<WorkObserverOf> work_observers{nullptr};

struct Names {
  SpinLock lock;
  std::set<std::string, std::less<>> all;
};

Names* names = new Names;

}  // namespace

const std::string* lasting_name(std::string_view text) {
  const std::lock_guard guard(names->lock);
  return &*names->all.emplace(text).first;
}

Address this_threads_event() {
  thread_local const char place = 0;
  return address_of(&place);
}

void set_work_observers(WorkObserverOf observer_of) { work_observers = observer_of; }

WorkObserver* work_observer(DriverKind kind) {
  const WorkObserverOf observer_of = work_observers.load(std::memory_order_acquire);
  return observer_of == nullptr || Unwatched::active() ? nullptr : observer_of(kind);
}

void restart_names_in_child() { names = new Names; }

}  // namespace gpuheap
