#pragma once

#include <list>

#include "order/timeline.hpp"
#include "pages/ledger.hpp"
#include "pages/page_table.hpp"
#include "pages/pending_releases.hpp"

namespace gpuheap {

// Pages from several places, mapped a second time side by side.
struct Alias {
  Span span;
  const std::vector<Span>* homes = nullptr;  // Its key in the cache.
  std::size_t pages = 0;
  StreamState* stream = nullptr;  // While no block uses it: whose work still may,
  Epoch epoch = kClean;           // and up to when.
  std::list<Alias*>::iterator idle_place;
};

// The aliases behind stitched blocks. They are cached by their list of pages, so a loop
// finds the same ones in every step and stops calling the driver.
class Aliases {
 public:
  // An idle alias costs addresses and page-table entries, but no memory. On the host driver each
  // page may also take one of the 65,530 mappings that Linux allows a process by default.
  static constexpr std::size_t kMostIdleAliases = 4096;
  static constexpr std::size_t kMostIdlePages = 32768;

  Aliases(Driver& driver, const PageTable& pages, Timeline& timeline, Ledger& ledger,
          PendingReleases& pending)
      : driver_(driver), pages_(pages), timeline_(timeline), ledger_(ledger), pending_(pending) {}

  // `homes` are spans of whole pages. They are shown side by side, in this order.
  Alias& acquire(std::vector<Span> homes);
  void release(Alias& alias, StreamState& stream, Epoch epoch);

  // Unmaps the idle aliases that show any of `doomed`: sorted spans that no work can touch.
  void drop_showing(std::span<const Span> doomed);
  // Lets go of the streams that are done with their idle aliases.
  void settle();
  void drop_unused();
  void drop_all();  // Never fails.

  [[nodiscard]] bool covers(Address address) const {
    return std::ranges::any_of(cache_,
                               [&](auto& each) { return each.second.span.contains(address); });
  }
  [[nodiscard]] const std::map<std::vector<Span>, Alias>& all() const { return cache_; }
  [[nodiscard]] const std::list<Alias*>& idle() const { return idle_; }

 private:
  [[nodiscard]] bool over_bound(std::size_t times = 1) const;
  static bool unused(const Alias& alias);
  void evict();
  void leave_idle(Alias& alias);
  void drop(Alias& alias);
  void forget_unmapped(Alias& alias);
  void give_back(Span addresses);

  Driver& driver_;
  const PageTable& pages_;
  Timeline& timeline_;
  Ledger& ledger_;
  PendingReleases& pending_;
  std::map<std::vector<Span>, Alias> cache_;
  std::list<Alias*> idle_;  // Least recently used first.
  std::size_t idle_pages_ = 0;
};

}  // namespace gpuheap
