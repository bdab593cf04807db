#pragma once

#include "heap/backing.hpp"
#include "heap/run_finder.hpp"

namespace gpuheap {

// Where a request may take memory from. Each includes those before it.
enum class Source : std::uint8_t {
  Own,     // What its lane freed, and what no work can touch.
  Passed,  // What other lanes freed and are done with.
  Growth,  // The other arena's idle pages, and new ones.
};

// Chooses the extents for a block: the best fit if there is one, else a stitch, else growth by the
// shortfall alone.
class Placement {
 public:
  struct Wish {
    Lane& lane;
    std::size_t size;
    std::size_t alignment;
    std::size_t ceiling;
    bool may_grow;
    bool may_stitch;
  };

  Placement(Extents& extents, Backing& backing, const PageTable& pages, Views& views,
            const Timeline& timeline)
      : extents_(extents), backing_(backing), pages_(pages), views_(views), timeline_(timeline) {}

  Place take(const Wish& wish, Source source);
  void give_back(const Place& place, Lane& lane, Epoch epoch);

 private:
  Place take_small(const Wish& wish, Source source);
  Place take_large(const Wish& wish, Source source);
  Place take_own_fit(const Wish& wish, Arena arena);
  Place borrow_from_large(const Wish& wish, Source source);
  bool adopt_small(const Wish& wish, Source source);
  Place grow_large(const Wish& wish);
  Place carry_out(const StitchPlan& plan);

  static Epoch horizon(const Lane& owner, const Wish& wish, Source source);
  [[nodiscard]] RunFinder finder(const Wish& wish, Source source) const;
  [[nodiscard]] StitchPlan plan(std::vector<Run> runs, const Wish& wish) const;

  Extents& extents_;
  Backing& backing_;
  const PageTable& pages_;
  Views& views_;
  const Timeline& timeline_;
};

}  // namespace gpuheap
