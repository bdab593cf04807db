#pragma once

#include "record/journal.hpp"

namespace gpuheap::journal {

// Sums blocks by stack, now and at their peak.
class Watch {
 public:
  explicit Watch(std::uint64_t first_block) : first_block_(first_block) {}

  void allocated(StackId stack, std::size_t nbytes) {
    Holding& holding = sums_.now[stack];
    holding = {holding.nbytes + nbytes, holding.blocks + 1};
    live_ += nbytes;
  }

  void freed(std::uint64_t block, StackId stack, std::size_t nbytes) {
    if (block < first_block_) return;
    keep_if_peak();
    Holding& holding = sums_.now.at(stack);
    holding = {holding.nbytes - nbytes, holding.blocks - 1};
    if (holding.blocks == 0) sums_.now.erase(stack);
    live_ -= nbytes;
  }

  Watched finish() && {
    keep_if_peak();
    return std::move(sums_);
  }

 private:
  // A peak is copied when the way down begins, and not at each step of the way up.
  void keep_if_peak() {
    if (live_ <= peak_) return;
    peak_ = live_;
    sums_.at_peak = sums_.now;
  }

  std::uint64_t first_block_;
  std::size_t live_ = 0;
  std::size_t peak_ = 0;
  Watched sums_;
};

}  // namespace gpuheap::journal
