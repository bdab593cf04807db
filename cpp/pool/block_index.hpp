#pragma once

#include "base/address_map.hpp"
#include "pool/records.hpp"

namespace gpuheap {

// Finds a pool's blocks, in any state, by the addresses that the program has.
class BlockIndex {
 public:
  void add(Block& block) {
    by_address_.insert(block.address, block);
    if (in_order_) in_order_->emplace(block.reach().begin, &block);
  }
  void remove(const Block& block) {
    by_address_.erase(block.address);
    if (in_order_) in_order_->erase(block.reach().begin);
  }

  [[nodiscard]] Block* at(Address address) const { return by_address_.find(address); }

  // The block whose reach has the address, or null.
  const Block* around(Address address) {
    if (const Block* block = at(address)) return block;
    if (!in_order_) {
      std::map<Address, Block*> ordered;
      for_each([&](Block& block) { ordered.emplace(block.reach().begin, &block); });
      in_order_ = std::move(ordered);
    }
    const auto after = in_order_->upper_bound(address);
    if (after == in_order_->begin()) return nullptr;
    const Block* block = std::prev(after)->second;
    return block->reach().contains(address) ? block : nullptr;
  }

  void for_each(auto visit) const { by_address_.for_each(visit); }

 private:
  AddressMap<Block> by_address_;
  // It is kept from the first time that an inner address is looked up, which most programs never
  // do.
  std::optional<std::map<Address, Block*>> in_order_;
};

}  // namespace gpuheap
