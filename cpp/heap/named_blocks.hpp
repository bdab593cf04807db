#pragma once

#include "heap/records.hpp"

namespace gpuheap {

// Blocks that a library has freed, and that a live graph may still name: they were live during its
// capture. The library would leave such memory in its cache for one stream, where replays go on
// using it. Here it stays whole and mapped, and only a request that the library would surely serve
// from it gets it: one of the same size, on the same lane.
class NamedBlocks {
 public:
  void add(Block& block) {
    block.state = Block::State::Named;
    blocks_.emplace(Key{block.lane, block.size}, &block);
  }

  Block* take(const Lane& lane, std::size_t size, std::size_t alignment) {
    const auto found = blocks_.find({&lane, size});
    if (found == blocks_.end() || found->second->place.address % alignment != 0) return nullptr;
    return blocks_.extract(found).mapped();
  }

  template <class Predicate>
  std::vector<Block*> take_all(Predicate wanted) {
    std::vector<Block*> taken;
    std::erase_if(blocks_, [&](const auto& entry) {
      if (!wanted(*entry.second)) return false;
      taken.push_back(entry.second);
      return true;
    });
    return taken;
  }

  [[nodiscard]] std::size_t count() const { return blocks_.size(); }

 private:
  using Key = std::pair<const Lane*, std::size_t>;

  std::multimap<Key, Block*> blocks_;
};

}  // namespace gpuheap
