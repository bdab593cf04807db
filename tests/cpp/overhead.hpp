#pragma once

#include "heap/locked_heap.hpp"

namespace gpuheap::testing {

// What a heap keeps besides memory. No limit caps these, so they must level off by themselves.
struct Overhead {
  std::size_t address_bytes = 0;
  std::size_t mapped_pages = 0;  // At home and in aliases.
  std::size_t streams = 0;
  std::size_t fences = 0;
};

inline Overhead overhead_of(const Resources& resources) {
  const std::vector<StreamState*>& streams = resources.timeline.streams();
  Overhead sum{.streams = streams.size()};
  for (const auto& [span, owner] : resources.pages.reservations()) {
    sum.address_bytes += span.size();
    sum.mapped_pages += resources.pages.table().pages_in({&span, 1}).size();
  }
  for (const auto& [homes, alias] : resources.pages.aliases().all()) {
    sum.address_bytes += alias.span.size();
    sum.mapped_pages += alias.pages;
  }
  for (const StreamState* stream : streams) sum.fences += stream->fences.size();
  return sum;
}

inline Overhead overhead_of(Heap& heap) { return overhead_of(LockedHeap(heap).memory()); }

}  // namespace gpuheap::testing
