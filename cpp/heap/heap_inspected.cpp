// The calls of an inspector.

#include "base/error.hpp"
#include "heap/heap.hpp"
#include "heap/pressure.hpp"
#include "record/events.hpp"

namespace gpuheap {
namespace {

std::atomic<AllocationHookOf> inspectors{nullptr};

}  // namespace

void set_allocation_hooks(AllocationHookOf hook_of) {
  inspectors = hook_of;
  ++observers;
  // Every pressure callback ends with a yield. This one is asked first.
  add_pressure_callback([](Heap& /*heap*/, std::size_t /*nbytes*/) {});
}

AllocationHook* allocation_hook(const Driver& driver) {
  const AllocationHookOf hook_of = inspectors.load(std::memory_order_acquire);
  return hook_of != nullptr ? hook_of(driver) : nullptr;
}

Address Heap::allocate_inspected(AllocationHook& hook, const Request& request) {
  Lock lock(lock_);
  open_allocator();
  ++inspected_allocations_;
  lock.unlock();
  const Rollback done([&] {
    lock.lock();
    --inspected_allocations_;
  });
  return hook.allocate(*this, request);
}

std::optional<Layout> Heap::lend(const Request& request, GuardMode guard_mode, Address outside) {
  const std::lock_guard guard(lock_);
  Allocator& allocator = open_allocator();
  if (loans_ == nullptr) loans_ = std::make_unique<Loans>(allocator);
  return loans_->lend(request, guard_mode, outside);
}

bool Heap::renew_block(Address address, const Request& request) noexcept {
  const std::lock_guard guard(lock_);
  bool renewed = false;
  // `lend` is asked next, and raises the error.
  ignoring_errors([&] {
    open_allocator();
    renewed = loans_->renew(address, request);
  });
  return renewed;
}

void Heap::withdraw_block(Address address) noexcept {
  const std::lock_guard guard(lock_);
  if (Block* block = find_live(address)) loans_->retire(*block, /*stream_exists=*/false);
}

void Heap::release_block(Address address, Release ending) noexcept {
  const std::lock_guard guard(lock_);
  if (Loans* open = loans()) ignoring_errors([&] { open->end(address, ending); });
}

void Heap::forget_poison() noexcept {
  const std::lock_guard guard(lock_);
  if (Loans* open = loans()) open->forget_poison();
}

void Heap::release_guard_slots() {
  const std::lock_guard guard(lock_);
  if (Loans* open = loans()) open->release_spares();
}

Block* Heap::find_live(Address address) const {
  if (allocator_ == nullptr) return nullptr;
  Block* lent = loans_ != nullptr ? loans_->find_live(address) : nullptr;
  return lent != nullptr ? lent : allocator_->find_live(address);
}

}  // namespace gpuheap
