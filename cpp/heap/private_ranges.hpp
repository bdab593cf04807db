#pragma once

// Addresses whose pages the caller commits and releases itself, under the heap's limit. Spans are
// multiples of `kGranule`. Releasing waits for the whole device.

#include "heap/heap.hpp"

namespace gpuheap {

Span reserve_private(Heap& heap, std::size_t size);
void commit_private(Heap& heap, Span span, std::size_t page_size);
void release_private(Heap& heap, Span span);
void unreserve_private(Heap& heap, Span range);

}  // namespace gpuheap
