#pragma once

#include "heap/page_table.hpp"
#include "heap/timeline.hpp"

namespace gpuheap {

// The second mappings behind stitched blocks. They are cached by their list of pages, so a loop
// finds the same ones on every turn and stops calling the driver.
class Views {
 public:
  // An idle view costs addresses and page-table entries, but no memory. On the host driver each
  // page may also take one of the 65,530 mappings that Linux allows a process by default.
  static constexpr std::size_t kMostIdleViews = 4096;
  static constexpr std::size_t kMostIdlePages = 32768;

  Views(Driver& driver, const PageTable& pages, Timeline& timeline, Ledger& ledger,
        Leftovers& leftovers)
      : driver_(driver),
        pages_(pages),
        timeline_(timeline),
        ledger_(ledger),
        leftovers_(leftovers) {}

  // `homes` are spans of whole pages. They are shown side by side, in this order.
  View& acquire(std::vector<Span> homes);
  void release(View& view, Lane& lane, Epoch epoch);

  // Unmaps the idle views that show any of `doomed`: sorted spans that no work can touch.
  void drop_views_of(std::span<const Span> doomed);
  // Lets go of the lanes that are done with their idle views.
  void settle();
  void drop_unused();
  void drop_all();  // Never fails.

  [[nodiscard]] bool covers(Address address) const {
    return std::ranges::any_of(cache_,
                               [&](auto& each) { return each.second.span.contains(address); });
  }
  [[nodiscard]] const std::map<std::vector<Span>, View>& all() const { return cache_; }
  [[nodiscard]] const std::list<View*>& idle() const { return idle_; }

 private:
  [[nodiscard]] bool over_bound() const;
  static bool unused(const View& view);
  void evict();
  void leave_idle(View& view);
  void drop(View& view);
  void forget_unmapped(View& view);
  void give_back(Span addresses);

  Driver& driver_;
  const PageTable& pages_;
  Timeline& timeline_;
  Ledger& ledger_;
  Leftovers& leftovers_;
  std::map<std::vector<Span>, View> cache_;
  std::list<View*> idle_;  // Least recently used first.
  std::size_t idle_pages_ = 0;
};

}  // namespace gpuheap
