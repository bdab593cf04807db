#pragma once

#include "pool/backing.hpp"
#include "pool/run_finder.hpp"
#include "pool/stream_caches.hpp"

namespace gpuheap {

// Chooses the extents for a block: the best fit if there is one, else a stitch, else growth by the
// shortfall alone.
class Placement {
 public:
  Placement(Resources& resources, Extents& extents, Backing& backing, const StreamCaches& caches)
      : resources_(resources), extents_(extents), backing_(backing), caches_(caches) {}

  Place take(const PlacementRequest& request, Source source);
  void give_back(const Place& place, StreamCache& cache, Epoch epoch);

 private:
  Place take_small(const PlacementRequest& request, Source source);
  Place take_large(const PlacementRequest& request, Source source);
  Place take_own_fit(const PlacementRequest& request, Region region);
  Place borrow_from_large(const PlacementRequest& request, Source source);
  bool adopt_small(const PlacementRequest& request, Source source);
  Place grow_large(const PlacementRequest& request);
  Place carry_out(const StitchPlan& plan);

  static Epoch horizon(const StreamCache& owner, const PlacementRequest& request, Source source);
  [[nodiscard]] RunFinder finder(const PlacementRequest& request, Source source) const;
  [[nodiscard]] StitchPlan plan(std::vector<Run> runs, const PlacementRequest& request) const;

  Resources& resources_;
  Extents& extents_;
  Backing& backing_;
  const StreamCaches& caches_;
};

}  // namespace gpuheap
