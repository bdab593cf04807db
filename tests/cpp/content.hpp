#pragma once

#include "pool/records.hpp"

namespace gpuheap::testing {

// A block, and the byte that marks it as its owner's.
struct Content {
  Address address = 0;
  std::size_t nbytes = 0;
  std::uint8_t mark = 0;

  void write() const {
    for_each_sample([&](std::uint8_t& byte) { byte = mark; });
  }

  [[nodiscard]] bool intact() const {
    bool same = true;
    for_each_sample([&](std::uint8_t byte) { same = same && byte == mark; });
    return same;
  }

 private:
  // Both ends, and round addresses in between. An alias keeps the offsets within a page, so blocks
  // that share memory sample the same bytes even where their addresses differ.
  void for_each_sample(auto visit) const {
    const std::size_t stride = nbytes <= kLargestTiny ? kMinAlignment : 256 * KiB;
    auto* first = static_cast<std::uint8_t*>(pointer_to(address));
    visit(first[0]);
    visit(first[nbytes - 1]);
    for (Address at = round_up(address, stride); at < address + nbytes; at += stride) {
      visit(first[at - address]);
    }
  }
};

}  // namespace gpuheap::testing
