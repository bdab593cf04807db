#include "heap/pressure.hpp"

#include <atomic>

#include "base/error.hpp"
#include "heap/heap.hpp"

namespace gpuheap {
namespace {

// A list that only grows needs no lock, so a fork cannot catch one held.
struct Entry {
  PressureCallback callback;
  const Entry* earlier;
};

std::atomic<const Entry*> latest{nullptr};
std::atomic<const ShortageExplainer*> explainer_now{nullptr};
thread_local bool in_callback = false;

}  // namespace

void add_pressure_callback(PressureCallback callback) {
  auto* entry = new Entry{std::move(callback), latest.load()};
  while (!latest.compare_exchange_weak(entry->earlier, entry)) {
  }
}

std::vector<PressureCallback> pressure_callbacks() {
  std::vector<PressureCallback> callbacks;
  for (const Entry* entry = latest; entry != nullptr && !in_callback; entry = entry->earlier) {
    callbacks.push_back(entry->callback);
  }
  return callbacks;
}

void set_shortage_explainer(ShortageExplainer explainer) {
  explainer_now = new ShortageExplainer(std::move(explainer));
}

const ShortageExplainer* shortage_explainer() { return explainer_now; }

void run_pressure_callback(const PressureCallback& callback, Heap& heap, std::size_t nbytes) {
  in_callback = true;
  const Rollback done([] { in_callback = false; });
  callback(heap, nbytes);
  if (AllocationHook* hook = allocation_hook(heap.driver())) hook->yield(heap);
}

}  // namespace gpuheap
