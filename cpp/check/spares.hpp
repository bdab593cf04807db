#pragma once

#include "check/blocks.hpp"

namespace gpuheap::check {

// Small blocks that have passed the quarantine, kept whole for the next request of their size.
// Release one layout and making another goes through a dozen trees and lists, and a job's own work
// leaves all of those out of the cache.
class Spares {
 public:
  Spares(Blocks& blocks, GuardMode wanted) : blocks_(blocks), wanted_(wanted) {}

  // The block is gone, poisoned and still on layout. False if it is not of a kind to be kept.
  bool keep(const CheckedPtr& block, std::size_t most_bytes);
  // Lent again, and as if new. Null if there is none for the request.
  Checked* take(Heap& heap, const Request& request);
  void release_all();

  [[nodiscard]] bool has_blocks_of(const Heap& heap) const;

 private:
  static std::uint64_t key_of(const Heap& heap, std::size_t nbytes) {
    return std::uint64_t{heap.id()} << 32 | nbytes;
  }

  Blocks& blocks_;
  GuardMode wanted_;
  std::unordered_map<std::uint64_t, std::vector<CheckedPtr>> by_size_;
  std::size_t bytes_ = 0;
  std::size_t count_ = 0;
};

}  // namespace gpuheap::check
