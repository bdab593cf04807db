// The calls that take any address, not only the start of a block of the caller's own.

#include "base/error.hpp"
#include "heap/heap.hpp"

namespace gpuheap {
namespace {

Location locate_in_private_range(const Allocator& allocator, Span range, Address address) {
  for (const Span stretch : allocator.pages.committed(range)) {
    if (stretch.contains(address)) return {Location::Kind::PrivatePages, stretch};
  }
  return {Location::Kind::Unused};
}

}  // namespace

Location Heap::locate(Address address) {
  const std::lock_guard guard(lock_);
  if (allocator_ == nullptr) return {};
  Allocator& allocator = *allocator_;
  if (const Loans::Entry* lent = loans_ != nullptr ? loans_->around(address) : nullptr) {
    const bool usable = lent->block->live() && address >= lent->loan.span.begin && !retired_;
    if (!usable) return {Location::Kind::Unused};
    return {Location::Kind::Block, lent->loan.span, lent->block->library};
  }
  // Once asked, the allocator keeps its blocks in order, which would slow every loan.
  const bool all_lent = loans_ != nullptr && loans_->all().size() == allocator.blocks.size();
  if (const Block* block = all_lent ? nullptr : allocator.find_at_or_before(address)) {
    const Span span{block->place.address, block->place.address + block->requested};
    if (address < span.begin + block->size && block->state == Block::State::Live && !retired_) {
      return {Location::Kind::Block, span, block->library};
    }
  }
  for (const Span range : allocator.private_ranges) {
    if (range.contains(address)) return locate_in_private_range(allocator, range, address);
  }
  const auto& ranges = allocator.extents.ranges();
  const auto after = ranges.upper_bound(address);
  const bool at_home = after != ranges.begin() && std::prev(after)->second.span.contains(address);
  return {at_home || allocator.views.covers(address) ? Location::Kind::Unused
                                                     : Location::Kind::Elsewhere};
}

}  // namespace gpuheap
