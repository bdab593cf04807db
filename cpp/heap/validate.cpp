// The heap's invariants, as code. Together they prove that no two blocks share a physical byte:
// extents tile the pages, and each used extent belongs to one block or one slab.

#include <bit>
#include <unordered_map>
#include <unordered_set>

#include "base/error.hpp"
#include "heap/survey.hpp"

namespace gpuheap {
namespace {

void expect(bool holds, const char* invariant) {
  if (!holds)
    throw Error(std::string("The heap is corrupt. This does not hold: ") + invariant + ".");
}

class Validator {
 public:
  explicit Validator(const Allocator& allocator) : heap_(allocator) {}

  void run() {
    for (const auto& [address, range] : heap_.extents.ranges()) check_range(range);
    heap_.blocks.for_each([&](const Block& block) { check_block(block); });
    check_slabs();
    check_views();
    check_lanes();
    expect(unclaimed_.empty(), "every used extent belongs to a block or a slab");
    check_ledger();
  }

 private:
  void check_range(const Extents::Range& range) {
    std::vector<Span> backed;
    const Extent* before = range.edge;
    for (const Extent* extent = before->after; extent != nullptr; extent = extent->after) {
      expect(extent->before == before && extent->span.begin == before->span.end &&
                 extent->span.begin < extent->span.end,
             "extents tile their range");
      if (extent->state == Extent::State::Used) {
        unclaimed_.insert(extent);
      } else {
        check_indexed(*extent);
      }
      if (extent->state != Extent::State::Vacant) {
        if (backed.empty() || backed.back().end != extent->span.begin)
          backed.push_back(extent->span);
        backed.back().end = extent->span.end;
        held_.in(extent->arena) += extent->span.size();
      }
      before = extent;
    }
    expect(before->span.end == range.span.end, "extents tile their range");
    expect(!heap_.backing.stitching() || backed == heap_.pages.committed(range.span),
           "exactly the extents that are not vacant have pages");
  }

  void check_indexed(const Extent& extent) {
    expect(extent.before->state != extent.state || extent.before->lane != extent.lane ||
               (extent.state == Extent::State::Free && extent.before->epoch != extent.epoch),
           "like neighbours are merged");
    const bool free = extent.state == Extent::State::Free;
    const SizeIndex& index =
        free ? extent.lane->free.in(extent.arena) : heap_.extents.vacant(extent.arena);
    const auto entry = index.find({extent.span.size(), extent.span.begin});
    expect(entry != index.end() && entry->second == &extent, "unused extents are indexed by size");
    expect(!free || extent.epoch <= extent.lane->last_free, "a lane knows its latest free");
    expect(!free || extent.lane->kind != StreamKind::Device || extent.epoch == kClean,
           "the device's lane has only clean memory");
    ++indexed_;
  }

  void check_block(const Block& block) {
    expect(heap_.blocks.find(block.place.address) == &block, "a block is found by its address");
    expect(block.requested <= block.size || block.state >= Block::State::Lent,
           "a block holds what was asked for");
    expect((block.state == Block::State::Recent) == (block.lane->recent == &block),
           "a lane knows its recent block");
    ++references_[block.lane];
    if (block.state == Block::State::Parked) {
      waits_ += block.waits;
    } else {
      for (const Lane* lane : block.used_on) ++references_[lane];
    }
    if (block.state == Block::State::Named) ++named_blocks_;
    if (block.live()) {
      live_bytes_ += block.requested;
      ++live_blocks_;
    }
    if (block.place.slab != nullptr) {
      check_slot(block);
    } else {
      check_pieces(block);
    }
  }

  void check_slot(const Block& block) {
    const Span slab = block.place.slab->extent->span;
    const std::size_t offset = block.place.address - slab.begin;
    expect(slab.size() == block.size * Slabs::kSlots && offset < slab.size() &&
               offset % block.size == 0,
           "a tiny block is a slot of its slab");
    taken_slots_[block.place.slab] |= 1U << (offset / block.size);
  }

  void check_pieces(const Block& block) {
    const PageTable& pages = heap_.pages;
    const View* view = block.place.view;
    std::vector<Span> homes;
    std::size_t size = 0;
    for (const Extent* piece = block.place.pieces; piece != nullptr; piece = piece->next_piece) {
      expect(unclaimed_.erase(piece) == 1, "no two blocks share an extent");
      size += piece->span.size();
      homes.push_back(piece->span);
    }
    expect(size == block.size && size > 0, "a block's pieces add up to its size");
    if (view == nullptr) {
      return expect(homes.size() == 1 && homes.front().begin == block.place.address,
                    "a block without a view is one extent, at its home address");
    }
    const Address first = homes.front().begin;
    homes.front().begin = pages.floor(first);
    homes.back().end = pages.ceiling(homes.back().end);
    expect(homes == *view->homes && view->lane == nullptr &&
               block.place.address - view->span.begin == first - homes.front().begin,
           "a view shows exactly its block's pieces");
    ++views_in_use_;
  }

  void check_slabs() {
    expect(taken_slots_.size() == heap_.slabs.count(), "empty slabs are given back");
    for (const auto& [slab, taken] : taken_slots_) {
      expect(taken == ~slab->free_slots, "a slab's free slots are those without a block");
      expect(unclaimed_.erase(slab->extent) == 1, "no two slabs share an extent");
    }
  }

  void check_views() {
    expect(views_in_use_ + heap_.views.idle().size() == heap_.views.all().size(),
           "a view is idle or belongs to one block");
    for (const View* view : heap_.views.idle()) ++references_[view->lane];
    for (const auto& [homes, view] : heap_.views.all()) {
      for (const Span home : homes) {
        expect(heap_.pages.committed(home) == std::vector{home},
               "a view shows only whole pages that are held");
      }
    }
  }

  void check_lanes() {
    std::size_t indexed = 0;
    std::size_t parked = 0;
    bool free_bytes_are_known = true;
    for (const Arena arena : kArenas) indexed += heap_.extents.vacant(arena).size();
    for (const Lane* lane : heap_.timeline.lanes()) {
      std::size_t free_bytes = 0;
      for (const SizeIndex& index : lane->free) {
        indexed += index.size();
        for (const auto& [key, extent] : index) free_bytes += extent->span.size();
      }
      free_bytes_are_known = free_bytes_are_known && free_bytes == lane->free_bytes;
      parked += lane->parked.size();
      expect(lane->references == references_[lane] + lane->parked.size(),
             "a lane counts what refers to it");
    }
    expect(indexed == indexed_, "the indexes hold nothing but unused extents");
    expect(free_bytes_are_known, "a lane knows how much it has free");
    expect(named_blocks_ == heap_.named.count(), "a block that a graph may name can be found");
    expect(parked == waits_, "a parked block stands in the queue of every lane that it waits for");
  }

  void check_ledger() {
    const Stats& stats = heap_.ledger.stats();
    const OutsideUse& outside = heap_.ledger.outside_use();
    std::size_t held = outside.held_bytes + heap_.detached_bytes;
    for (const Arena arena : kArenas) {
      expect(held_.in(arena) == heap_.backing.held(arena), "an arena knows its size");
      held += held_.in(arena);
    }
    for (const Span range : heap_.private_ranges) {
      for (const Span stretch : heap_.pages.committed(range)) held += stretch.size();
    }
    expect(stats.held_bytes == held, "held bytes are the sum of all pages and segments");
    expect(stats.live_bytes == live_bytes_ + outside.live_bytes &&
               stats.live_blocks == live_blocks_ + outside.live_blocks,
           "live bytes and blocks are the sum of all live blocks");
  }

  const Allocator& heap_;
  std::unordered_set<const Extent*> unclaimed_;
  std::unordered_map<const Slab*, std::uint32_t> taken_slots_;
  std::unordered_map<const Lane*, std::size_t> references_;
  PerArena<std::size_t> held_{};
  std::size_t indexed_ = 0;
  std::size_t waits_ = 0;
  std::size_t named_blocks_ = 0;
  std::size_t views_in_use_ = 0;
  std::size_t live_bytes_ = 0;
  std::size_t live_blocks_ = 0;
};

}  // namespace

void validate(const Allocator& allocator) { Validator(allocator).run(); }

}  // namespace gpuheap
