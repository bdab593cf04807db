#pragma once

#include "heap/heap_state.hpp"

namespace gpuheap::check {

// Pages with unmapped addresses on either side, each for one block at a time. Mapping is slow, so
// they are kept for the next block of their size.
class GuardSlots {
 public:
  explicit GuardSlots(HeapMemory& memory) : memory_(memory) {}

  std::optional<Span> take(const Request& request);
  // No work may still use the block. It does nothing for one that lies in no slot.
  void give_back_slot_of(Span block);
  void release_spares(std::size_t bytes_to_keep);

 private:
  std::optional<Span> create(std::size_t size, std::size_t ceiling);

  HeapMemory& memory_;
  std::multimap<std::size_t, Span> spares_;
  std::size_t spare_bytes_ = 0;
  std::size_t used_bytes_ = 0;
};

}  // namespace gpuheap::check
