#include "driver/onlooker.hpp"

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <set>
#include <utility>

#include "base/spin_lock.hpp"

namespace gpuheap {
namespace {

std::atomic<OnlookerOf> onlookers{nullptr};
thread_local bool unwatched = false;

struct Names {
  SpinLock lock;
  std::set<std::string, std::less<>> all;
};

Names* names = new Names;

[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { names = new Names; });

}  // namespace

const std::string* lasting_name(std::string_view text) {
  const std::lock_guard guard(names->lock);
  return &*names->all.emplace(text).first;
}

Address this_threads_event() { return address_of(&unwatched); }

void set_onlookers(OnlookerOf onlooker_of) { onlookers = onlooker_of; }

bool has_onlookers() { return onlookers != nullptr; }

Onlooker* onlooker(DriverKind kind) {
  const OnlookerOf onlooker_of = onlookers.load(std::memory_order_acquire);
  return onlooker_of == nullptr || unwatched ? nullptr : onlooker_of(kind);
}

Unwatched::Unwatched() : was_unwatched_(std::exchange(unwatched, true)) {}
Unwatched::~Unwatched() { unwatched = was_unwatched_; }

}  // namespace gpuheap
