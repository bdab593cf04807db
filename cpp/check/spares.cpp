#include "check/spares.hpp"

#include <ranges>

namespace gpuheap::check {

bool Spares::keep(const CheckedPtr& block, std::size_t most_bytes) {
  constexpr std::size_t kMostSpares = 4096;
  const Layout& layout = block->layout;
  if (wanted_ != GuardMode::RedZones || layout.footprint > kLargestSmall) return false;
  // Only sizes that do not come back pile up, and the others are soon here again.
  if (bytes_ + layout.footprint > most_bytes || count_ == kMostSpares) release_all();
  by_size_[key_of(*block->heap, layout.span.size())].push_back(block);
  bytes_ += layout.footprint;
  ++count_;
  return true;
}

Checked* Spares::take(Heap& heap, const Request& request) {
  if (request.nbytes > kLargestSmall) return nullptr;
  const auto found = by_size_.find(key_of(heap, request.nbytes));
  if (found == by_size_.end() || found->second.empty()) return nullptr;
  const CheckedPtr block = std::move(found->second.back());
  found->second.pop_back();
  bytes_ -= block->layout.footprint;
  --count_;

  // A graph, an open race or a launch that may yet fault still has to tell of its last life.
  constexpr long kHereAndInBlocks = 2;
  const Address address = block->layout.span.begin;
  if (block.use_count() > kHereAndInBlocks || !heap.renew_block(address, request)) {
    blocks_.give_back(block, Release::Poisoned);
    return nullptr;
  }
  block->begin_next_life();
  return block.get();
}

void Spares::release_all() {
  for (const auto& [key, blocks] : std::exchange(by_size_, {})) {
    for (const CheckedPtr& block : blocks) blocks_.give_back(block, Release::Poisoned);
  }
  bytes_ = count_ = 0;
}

bool Spares::has_blocks_of(const Heap& heap) const {
  return std::ranges::any_of(std::views::values(by_size_), [&](const auto& blocks) {
    return !blocks.empty() && blocks.front()->heap == &heap;
  });
}

}  // namespace gpuheap::check
