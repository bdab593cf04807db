#pragma once

// Memory that a library takes from the driver itself, but that counts as the heap's.

#include "heap/heap.hpp"

namespace gpuheap {

// Sets aside up to `request.nbytes` under the limits, for a library's own allocator to take, and
// returns how much. One thread at a time has a promise. It counts what was taken before it ends it.
std::size_t promise_room(Heap& heap, const Request& request);
void end_promise(Heap& heap) noexcept;

void set_outside_use(Heap& heap, const OutsideUse& use, Library library = Library::PyTorch);
// Tells the journal of one block of such memory. `journal::freed` ends it.
void note_outside_block(Heap& heap, const journal::BlockFacts& block, StackId stack);

}  // namespace gpuheap
