#include "heap/allocation_hook.hpp"

#include "heap/pressure.hpp"
#include "record/events.hpp"

namespace gpuheap {
namespace {

std::atomic<AllocationHookOf> hooks{nullptr};

}  // namespace

void set_allocation_hooks(AllocationHookOf hook_of) {
  hooks = hook_of;
  ++observers;
  // The hook yields after each pressure callback. This empty one makes it do so before the others.
  add_pressure_callback([](Heap& /*heap*/, std::size_t /*nbytes*/) {});
}

AllocationHook* allocation_hook(const Driver& driver) {
  const AllocationHookOf hook_of = hooks.load(std::memory_order_acquire);
  return hook_of != nullptr ? hook_of(driver) : nullptr;
}

}  // namespace gpuheap
