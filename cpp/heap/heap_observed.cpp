// Allocating and freeing while someone looks on.

#include "heap/heap.hpp"
#include "record/events.hpp"

namespace gpuheap {

Address Heap::allocate_observed(const Request& request) {
  const StackId stack = journal::stack_if_wanted();
  AllocationHook* hook = request.nbytes > 0 ? allocation_hook(driver_) : nullptr;
  const Address lent = hook != nullptr ? allocate_inspected(*hook, request) : 0;
  // The caller asks again with more effort, and that may be enough for a loan.
  if (hook != nullptr && lent == 0 && request.effort == Effort::Reuse) return 0;
  std::optional<LateWaiting> waiting(std::in_place);
  Lock lock(lock_, std::try_to_lock);
  if (!lock.owns_lock()) {
    LateWaiting::begin();
    lock.lock();
  }
  open_allocator();
  const Address address = lent != 0 ? lent : take_block(lock, request);
  if (address == 0) return 0;
  if (lent == 0 && loans_ != nullptr) loans_->forget_poison();
  if (journal::active()) {
    journal::allocated(
        allocator_->ledger.tag(),
        {address, request.nbytes, request.stream.handle, request.library, request.name}, stack);
  }
  lock.unlock();
  waiting.reset();
  if (hook != nullptr && lent == 0) hook->passed_over({address, address + request.nbytes});
  if (subscribed()) {
    publish({Event::Kind::Alloc, address, request.nbytes, driver_.device(), request.stream.handle,
             name_of(request.library)});
  }
  return address;
}

FreedBlock Heap::free_observed(Address address, bool stream_exists) {
  const StackId stack = journal::stack_if_wanted();
  std::optional<std::unique_ptr<Fence>> separate_work =
      driver_.has_met_separate_context() ? fence_separate_context(address) : std::nullopt;
  Lock lock(lock_);
  Block* block = find_live(address);
  if (block == nullptr || block->leaving) {
    lock.unlock();
    if (AllocationHook* hook = allocation_hook(driver_)) hook->refused_free(address, this);
    return {};
  }
  if (subscribed() && !retired_) {
    block->leaving = true;
    const Event event{Event::Kind::Free, address,           block->requested,
                      driver_.device(),  stream_of(*block), name_of(block->library)};
    lock.unlock();
    publish(event);
    lock.lock();
    block = find_live(address);  // A subscriber may have closed the heap.
    if (block == nullptr || !std::exchange(block->leaving, false)) return {};
  }
  if (journal::active()) journal::freed(address, stack);
  if (separate_work) {
    Allocator::used_on(*block, allocator_->timeline.add_separate_work(*std::move(separate_work)));
  }
  if (block->state == Block::State::Live) return free_block(lock, *block, stream_exists);
  const FreedBlock freed{block->requested, stream_of(*block)};
  const bool captured = loans_->retire(*block, stream_exists);
  lock.unlock();
  allocation_hook(driver_)->freed(*this, {address, address + freed.requested}, captured);
  return freed;
}

void Heap::note_outside_block(const journal::BlockFacts& block, StackId stack) {
  if (!journal::active()) return;
  const std::lock_guard guard(lock_);
  journal::allocated(open_allocator().ledger.tag(), block, stack);
}

void Heap::show_to_journal() {
  const std::lock_guard guard(lock_);
  if (allocator_ == nullptr) return;
  const Ledger& ledger = allocator_->ledger;
  journal::now_holds(ledger.tag(), ledger.stats().held_bytes);
  allocator_->blocks.for_each([&](const Block& block) {
    if (block.state == Block::State::Live) adopt_into_journal(block, block.place.address);
  });
  if (loans_ == nullptr) return;
  for (const auto& [room, lent] : loans_->all()) {
    if (lent.block->live()) adopt_into_journal(*lent.block, lent.loan.span.begin);
  }
}

void Heap::adopt_into_journal(const Block& block, Address address) const {
  journal::adopt(allocator_->ledger.tag(),
                 {address, block.requested, stream_of(block), block.library});
}

}  // namespace gpuheap
