#pragma once

#include "pool/pool.hpp"

namespace gpuheap {

// A pool's memory at the addresses that programs see. A stitched block is a segment of its own, and
// its pieces are left out of their home segments, so that nothing counts twice.
struct Snapshot {
  struct Entry {
    Span span;
    std::size_t requested;
    StreamHandle stream;
    bool live;  // Else it is freed, and waits for other streams.
  };

  // What the heap keeps besides memory. No limit caps these, so they must level off by themselves.
  struct Overhead {
    std::size_t address_bytes = 0;
    std::size_t mapped_pages = 0;  // At home and in aliases.
    std::size_t streams = 0;
    std::size_t fences = 0;
  };

  std::vector<Segment> segments;  // Both are in address order.
  std::vector<Entry> blocks;
  Overhead overhead;
};

Snapshot take_snapshot(const Resources& resources, const Pool& pool);

}  // namespace gpuheap
