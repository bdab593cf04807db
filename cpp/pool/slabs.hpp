#pragma once

#include "pool/placement.hpp"

namespace gpuheap {

// Tiny blocks, in slots of one size. A slab is a small block of its cache, and goes back when
// empty.
class Slabs {
 public:
  static constexpr std::size_t kSlots = 32;

  explicit Slabs(Placement& placement) : placement_(placement) {}

  Place take(const PlacementRequest& request, Source source);
  void give_back(const Place& place, StreamCache& cache, Epoch epoch);

  [[nodiscard]] std::size_t count() const { return records_.in_use(); }

 private:
  Placement& placement_;
  ObjectPool<Slab> records_;
};

}  // namespace gpuheap
