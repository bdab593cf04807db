#pragma once

#include "heap/request.hpp"

namespace gpuheap {

class Heap;

// Takes over a heap's blocks, as loans: see `heap/loans.hpp`. Its calls come with no lock held.
class AllocationHook {
 public:
  virtual ~AllocationHook() = default;

  // Zero leaves the request to the heap, which then calls `passed_over` if it succeeds.
  virtual Address allocate(Heap& heap, const Request& request) = 0;
  virtual void passed_over(Span block) noexcept = 0;
  virtual void used_on(Address address, Driver& device, const StreamRef& stream) noexcept = 0;
  // The loan lasts until the inspector ends it. A graph may go on using a block that is `captured`.
  virtual void freed(Heap& heap, Span span, bool captured) noexcept = 0;

  // Calls that were refused. A library tries its frees on every heap, so there `heap` says which;
  // with null the address is known to be wrong.
  virtual void refused_free(Address address, const Heap* heap) noexcept = 0;
  virtual void refused_access(Span span) noexcept = 0;

  // Ends the loans of the freed blocks.
  virtual void yield(Heap& heap) noexcept = 0;
  // The heap is about to close. False if that would mean waiting, and it may not.
  virtual bool let_go(Heap& heap, bool may_wait) noexcept = 0;
};

using AllocationHookOf = AllocationHook* (*)(const Driver& driver);
void set_allocation_hooks(AllocationHookOf hook_of);    // Once, for the life of the process.
AllocationHook* allocation_hook(const Driver& driver);  // Null if there is none.

}  // namespace gpuheap
