#pragma once

#include "heap/heap.hpp"

namespace gpuheap {

// Waits for the streams that may use the heap's memory, then gives back everything. Does nothing on
// a closed heap.
void close_heap(Heap& heap);
// The same for a heap that nobody uses any more, if it can be done at once. Else it returns false.
bool try_close(Heap& heap);

// A claim keeps the live blocks mapped through a closing, for whoever still has their addresses.
void begin_claim(Heap& heap);
bool end_claim(Heap& heap) noexcept;  // True if closing is now due: see `close_when_done`.

}  // namespace gpuheap
