#pragma once

// An allocation that the fast path could not serve.

#include "heap/locked_heap.hpp"

namespace gpuheap {

inline bool worth_trying(const HeapMemory& memory, const Request& request) {
  return request.nbytes > 0 && request.nbytes <= memory.ledger.budget(kUnlimited);
}

// Both may unlock, and give zero if there is no room. The second is for a request that has already
// missed its stream's recent block.
Address take_block(LockedHeap& heap, const Request& request);
Address take_new_block(LockedHeap& heap, const Request& request, Timeline::Target target);

}  // namespace gpuheap
