#pragma once

// The fences that a free records. Recording waits while a stream's queue is full, so it is done
// without the heap's lock.

#include "heap/locked_heap.hpp"

namespace gpuheap {

// Fencing at the free keeps later work out of the block's wait. What fails here, the next poll
// does.
[[gnu::noinline]] void fence_users_and_unlock(LockedHeap&& heap, const Block& parked) noexcept;

// A separate context may be destroyed at any time, so only a thread that has it current may fence
// it. Like cudaFree, a free therefore covers the context that it is called under. The result is
// empty outside such a context, and null if the context cannot be fenced now.
std::optional<std::unique_ptr<Fence>> fence_separate_context(Heap& heap, Address freed) noexcept;

}  // namespace gpuheap
