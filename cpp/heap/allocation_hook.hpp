#pragma once

#include "pool/request.hpp"

namespace gpuheap {

class Heap;

// Takes over the blocks of a driver's heaps, through `Pool::take_clean` and the calls after it. The
// heap calls it with no lock held.
class AllocationHook {
 public:
  virtual ~AllocationHook() = default;

  // Zero leaves the request to the heap, which then calls `passed_over` if it succeeds.
  virtual Address allocate(Heap& heap, const Request& request) = 0;
  virtual void passed_over(Heap& heap, Span block) noexcept = 0;
  virtual void used_on(Address address, Driver& device, const StreamRef& stream) noexcept = 0;
  // The block is withheld until the hook releases it. A graph may go on using one that is
  // `captured`.
  virtual void freed(Heap& heap, Span span, bool captured) noexcept = 0;

  // Calls that were refused. A library tries its frees on every heap, so there `heap` says which;
  // with null the address is known to be wrong.
  virtual void refused_free(Address address, const Heap* heap) noexcept = 0;
  virtual void refused_access(Span span) noexcept = 0;

  // Releases the blocks that it withholds.
  virtual void yield(Heap& heap) noexcept = 0;
  // The heap is about to close. False if that would mean waiting, and the hook may not wait.
  virtual bool let_go(Heap& heap, bool may_wait) noexcept = 0;
};

// What a hook keeps for one heap, under that heap's lock.
class HookState {
 public:
  virtual ~HookState() = default;
};

using AllocationHookOf = AllocationHook* (*)(const Driver& driver);
void set_allocation_hooks(AllocationHookOf hook_of);    // Once, for the life of the process.
AllocationHook* allocation_hook(const Driver& driver);  // Null if there is none.

}  // namespace gpuheap
