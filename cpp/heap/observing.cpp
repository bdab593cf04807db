#include "heap/observing.hpp"

#include "heap/allocating.hpp"
#include "heap/freeing.hpp"
#include "pool/snapshot.hpp"
#include "record/events.hpp"

namespace gpuheap {
namespace {

Address allocate_through(AllocationHook& hook, Heap& heap, const Request& request) {
  LockedHeap locked(heap);
  HeapMemory& memory = locked.memory();  // Closing waits for this count, so the memory stays.
  ++memory.hooked_allocations;
  const Rollback done([&] { --memory.hooked_allocations; });
  Address address = 0;
  locked.unlocked([&] { address = hook.allocate(heap, request); });
  return address;
}

// Subscribers hear of a free while the block is still live. Null if it no longer is afterwards.
Block* announce_free(LockedHeap& heap, Block& block) {
  const Event event{Event::Kind::Free, block.address,
                    block.requested,   heap.heap().driver().device(),
                    block.stream(),    name_of(block.library)};
  const Address address = block.address;
  block.leaving = true;
  heap.unlocked([&] { publish(event); });
  Block* same = heap.find_live(address);
  return same != nullptr && std::exchange(same->leaving, false) ? same : nullptr;
}

}  // namespace

Address allocate_observed(Heap& heap, const Request& request) {
  const StackId stack = journal::stack_if_wanted();
  AllocationHook* hook = request.nbytes > 0 ? allocation_hook(heap.driver()) : nullptr;
  const Address hooked = hook != nullptr ? allocate_through(*hook, heap, request) : 0;
  // The caller asks again with more effort, and that may be enough for the hook.
  if (hook != nullptr && hooked == 0 && request.effort == Effort::Reuse) return 0;
  Address address = hooked;
  {
    const LateWaiting waiting;
    LockedHeap locked(heap, waiting);
    if (address == 0) address = take_block(locked, request);
    const journal::HeapTag& tag = locked.memory().ledger.tag();
    if (address == 0) return 0;
    if (journal::active()) {
      journal::allocated(
          tag, {address, request.nbytes, request.stream.handle, request.library, request.name},
          stack);
    }
    locked.hands_out_block();
  }
  if (hook != nullptr && hooked == 0) hook->passed_over(heap, {address, address + request.nbytes});
  if (subscribed()) {
    publish({Event::Kind::Alloc, address, request.nbytes, heap.driver().device(),
             request.stream.handle, name_of(request.library)});
  }
  return address;
}

FreedBlock free_observed(Heap& heap, Address address, bool stream_exists) noexcept {
  const StackId stack = journal::stack_if_wanted();
  Driver& driver = heap.driver();
  std::optional<std::unique_ptr<Fence>> separate_work =
      driver.has_met_separate_context() ? fence_separate_context(heap, address) : std::nullopt;
  LockedHeap locked(heap);
  Block* block = locked.find_live(address);
  if (block == nullptr || block->leaving) {
    locked.unlock();
    if (AllocationHook* hook = allocation_hook(driver)) hook->refused_free(address, &heap);
    return {};
  }
  if (subscribed() && !locked.state().retired) block = announce_free(locked, *block);
  if (block == nullptr) return {};

  HeapMemory& memory = *locked.memory_if_any();
  if (journal::active()) journal::freed(address, stack);
  if (separate_work) {
    memory.pool.used_on(*block, memory.timeline.add_separate_work(*std::move(separate_work)));
  }
  const FreedBlock freed{block->requested, block->stream()};
  if (block->under_hook()) {
    const bool captured = memory.pool.withhold(*block, stream_exists);
    locked.unlock();
    allocation_hook(driver)->freed(heap, {address, address + freed.requested}, captured);
  } else {
    memory.pool.free(*block, stream_exists);
    if (block->state == Block::State::Parked) fence_users_and_unlock(std::move(locked), *block);
  }
  return freed;
}

void show_to_journal(Heap& heap) {
  const LockedHeap locked(heap);
  const HeapMemory* memory = locked.memory_if_any();
  if (memory == nullptr) return;
  journal::now_holds(memory->ledger.tag(), memory->ledger.stats().held_bytes);
  memory->pool.blocks().for_each([&](const Block& block) {
    if (block.live()) adopt_into_journal(*memory, block);
  });
}

void adopt_into_journal(const HeapMemory& memory, const Block& block) {
  journal::adopt(memory.ledger.tag(),
                 {block.address, block.requested, block.stream(), block.library});
}

void observe_held(Heap& heap, HeldObserver observer) {
  LockedHeap locked(heap);
  const Snapshot now = take_snapshot(locked.memory().pool);
  locked.held_changes().set_observer(std::move(observer));
  for (const Segment& segment : now.segments) locked.held_changes().add(segment, /*taken=*/true);
}

}  // namespace gpuheap
