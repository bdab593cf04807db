#pragma once

#include <bit>

#include "pool/placement.hpp"

namespace gpuheap {

// Tiny blocks, in slots of one size. A slab is a small block of its cache, and goes back when
// empty.
class Slabs {
 public:
  static constexpr std::size_t kSlots = 32;

  explicit Slabs(Placement& placement) : placement_(placement) {}

  Place take(const PlacementRequest& request, Source source) {
    std::list<Slab*>& open = open_slabs(request.cache, request.size);
    if (open.empty()) {
      PlacementRequest whole = request;
      whole.size = request.size * kSlots;
      whole.alignment = alignment_of(request.size);
      const Place place = placement_.take(whole, source);
      if (!place) return {};
      Slab& slab = records_.create();
      slab = {place.pieces, kAllFree, kClean, open.insert(open.begin(), &slab)};
    }
    Slab& slab = *open.front();
    const std::size_t slot = std::countr_zero(slab.free_slots);
    slab.free_slots &= slab.free_slots - 1;
    if (slab.free_slots == 0) open.pop_front();
    return {.address = slab.extent->span.begin + (slot * request.size), .slab = &slab};
  }

  void give_back(const Place& place, StreamCache& cache, Epoch epoch) {
    Slab& slab = *place.slab;
    const std::size_t slot_size = slab.extent->span.size() / kSlots;
    std::list<Slab*>& open = open_slabs(cache, slot_size);
    if (slab.free_slots == 0) slab.open_place = open.insert(open.begin(), &slab);
    slab.free_slots |= 1U << ((place.address - slab.extent->span.begin) / slot_size);
    slab.epoch = std::max(slab.epoch, epoch);
    if (slab.free_slots != kAllFree) return;
    open.erase(slab.open_place);
    placement_.give_back({.pieces = slab.extent}, cache, slab.epoch);
    records_.destroy(slab);
  }

  [[nodiscard]] std::size_t count() const { return records_.in_use(); }

 private:
  static constexpr std::uint32_t kAllFree = ~std::uint32_t{0};

  static std::list<Slab*>& open_slabs(StreamCache& cache, std::size_t slot_size) {
    return cache.open_slabs[(slot_size / kMinAlignment) - 1];
  }

  Placement& placement_;
  ObjectPool<Slab> records_;
};

}  // namespace gpuheap
