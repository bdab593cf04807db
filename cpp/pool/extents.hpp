#pragma once

#include "base/object_pool.hpp"
#include "pool/records.hpp"

namespace gpuheap {

// The map of home addresses. Each range is tiled by a list of extents in address order. Vacant
// and free extents stand in a size index, merged with neighbours of the same state and cache.
// This is bookkeeping only: it never calls the driver, and cannot fail.
class Extents {
 public:
  struct Range {
    Span span;
    Extent* edge;
  };

  // Returns one used extent over the whole range, to be freed or vacated.
  Extent& add_range(Span span, Region region);
  void remove_range(Extent& whole_and_free);

  // Cuts `span` out of the vacant or free extents that cover it, which start at or after `from`.
  // What is left at either end stays as it was.
  Extent& take(Extent& from, Span span);
  Extent& free(Extent& used, StreamCache& cache, Epoch epoch);  // Returns what it has merged into.
  void vacate(Extent& used);
  void hand_over(Extent& free, StreamCache& cache, Epoch epoch);

  // While a request waits for what was freed up to `goal`, later frees do not merge with that
  // memory. They would give it their stamp, and a busy thread could keep it out of reach for ever.
  void begin_wait(Epoch goal) {
    if (waits_++ == 0) awaited_ = goal;
  }
  void end_wait() {
    if (--waits_ == 0) awaited_ = kForever;
  }

  [[nodiscard]] Extent* find_vacant(Region region, std::size_t size) const;
  [[nodiscard]] const std::map<Address, Range>& ranges() const { return ranges_; }
  [[nodiscard]] const SizeIndex& vacant(Region region) const { return vacant_.in(region); }

 private:
  [[nodiscard]] bool merges(const Extent& extent, const Extent* neighbour) const;
  SizeIndex& index_of(const Extent& extent);
  void index(Extent& extent);
  void unindex(Extent& extent);
  Extent& merge_and_index(Extent& extent);
  Extent& split(Extent& extent, Address at);
  void absorb_next(Extent& extent);

  ObjectPool<Extent> records_;
  std::map<Address, Range> ranges_;
  PerRegion<SizeIndex> vacant_;
  std::size_t waits_ = 0;
  Epoch awaited_ = kForever;  // The oldest goal.
};

}  // namespace gpuheap
