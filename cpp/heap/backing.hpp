#pragma once

#include "heap/extents.hpp"
#include "heap/views.hpp"

namespace gpuheap {

// Where the arenas get physical memory: pages mapped into reserved ranges or, without stitching,
// plain segments, each a range of its own.
class Backing {
 public:
  Backing(Driver& driver, Extents& extents, PageTable& pages, Views& views, Ledger& ledger,
          Leftovers& leftovers, bool stitching)
      : driver_(driver),
        extents_(extents),
        pages_(pages),
        views_(views),
        ledger_(ledger),
        leftovers_(leftovers),
        stitching_(stitching) {}

  [[nodiscard]] bool stitching() const { return stitching_; }
  [[nodiscard]] std::size_t held(Arena arena) const { return held_.in(arena); }
  [[nodiscard]] std::uint64_t mapping_calls_since_growth() const {
    return ledger_.stats().mapping_calls - mapping_calls_at_growth_;
  }

  // The vacant extent at whose start growth for a block of `size` goes. Null for plain segments.
  Extent* growth_site(Arena arena, std::size_t size);
  // Gives `lane` at least `shortfall` more free bytes, and returns the extent that holds them. Null
  // if the limit or the device forbids.
  Extent* grow(Arena arena, Extent* site, std::size_t shortfall, std::size_t ceiling, Lane& lane);

  // Gives back the whole pages among the free extents of `settled`, which no work can touch.
  void release_pages(Lane& settled);
  // Likewise for segments, in two steps, because the driver may wait while it frees one.
  std::vector<Region> detach_segments(Lane& settled);
  void reattach(const Region& refused_segment, Lane& settled);

  // Gives back everything. Never fails, and the arenas are unusable afterwards.
  void release_all();

 private:
  [[nodiscard]] std::size_t page_size(Arena arena, std::size_t shortfall,
                                      std::size_t ceiling) const;
  Extent* add_pages(Extent& site, std::size_t size, std::size_t page);
  Extent* add_segment(Arena arena, std::size_t size);

  Driver& driver_;
  Extents& extents_;
  PageTable& pages_;
  Views& views_;
  Ledger& ledger_;
  Leftovers& leftovers_;
  bool stitching_;
  PerArena<std::size_t> held_{};
  std::uint64_t mapping_calls_at_growth_ = 0;
};

}  // namespace gpuheap
