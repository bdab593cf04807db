#pragma once

#include <bit>
#include <utility>
#include <vector>

#include "base/units.hpp"

namespace gpuheap {

// Finds a record by its address, as every free must. Open addressing with linear probing: one
// cache line a lookup, and no allocation an entry.
template <class Record>
class AddressMap {
 public:
  [[nodiscard]] Record* find(Address address) const { return slots_[probe(address)].record; }

  void insert(Address address, Record& record) {
    if (++size_ * 2 > slots_.size()) double_capacity();
    slots_[probe(address)] = {address, &record};
  }

  // `address` is in the map. Later entries move up into the gap, so no tombstones pile up.
  void erase(Address address) {
    std::size_t gap = probe(address);
    for (std::size_t at = wrap(gap + 1); slots_[at].record != nullptr; at = wrap(at + 1)) {
      if (wrap(at - home(slots_[at].address)) >= wrap(at - gap)) {
        slots_[gap] = slots_[at];
        gap = at;
      }
    }
    slots_[gap] = {};
    --size_;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Slot& slot : slots_) {
      if (slot.record != nullptr) visit(*slot.record);
    }
  }

  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  struct Slot {
    Address address = 0;
    Record* record = nullptr;
  };

  [[nodiscard]] std::size_t wrap(std::size_t index) const { return index & mask_; }

  // The hash scatters neighbouring addresses on purpose. Keeping them together speeds up allocation
  // among a million blocks by under a fifth, and makes a free of small blocks up to twice as slow.
  [[nodiscard]] std::size_t home(Address address) const {
    constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    return (std::rotr(address, 8) * kGoldenRatio) >> shift_;  // The low byte is always zero.
  }

  [[nodiscard]] std::size_t probe(Address address) const {
    std::size_t at = home(address);
    while (slots_[at].address != address && slots_[at].record != nullptr) at = wrap(at + 1);
    return at;
  }

  void double_capacity() {
    const std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(slots_.size() * 2));
    mask_ = slots_.size() - 1;
    --shift_;
    for (const Slot& slot : old) {
      if (slot.record != nullptr) slots_[probe(slot.address)] = slot;
    }
  }

  static constexpr int kFirstBits = 8;
  std::vector<Slot> slots_ = std::vector<Slot>(1 << kFirstBits);
  std::size_t mask_ = (1 << kFirstBits) - 1;
  int shift_ = 64 - kFirstBits;
  std::size_t size_ = 0;
};

}  // namespace gpuheap
