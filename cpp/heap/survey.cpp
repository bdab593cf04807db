#include "heap/survey.hpp"

#include <unordered_set>

#include "heap/loans.hpp"

namespace gpuheap {
namespace {

Span span_of(const Block& block) { return {block.place.address, block.place.address + block.size}; }

Survey::Overhead overhead_of(const Allocator& allocator) {
  Survey::Overhead sum{.mapped_pages = allocator.pages.count(),
                       .lanes = allocator.timeline.lanes().size()};
  for (const auto& [address, range] : allocator.extents.ranges()) {
    sum.address_bytes += range.span.size();
  }
  for (const Span range : allocator.private_ranges) sum.address_bytes += range.size();
  for (const auto& [homes, view] : allocator.views.all()) {
    sum.address_bytes += view.span.size();
    sum.mapped_pages += view.pages;
  }
  for (const Lane* lane : allocator.timeline.lanes()) sum.fences += lane->fences.size();
  return sum;
}

}  // namespace

Survey survey(const Allocator& allocator) {
  Survey found{.overhead = overhead_of(allocator)};
  std::unordered_set<const Extent*> stitched;
  allocator.blocks.for_each([&](const Block& block) {
    if (block.state == Block::State::Recent || block.state == Block::State::Named) return;
    found.blocks.push_back(
        {span_of(block), std::min(block.requested, block.size), stream_of(block), block.live()});
    if (block.place.view == nullptr) return;
    found.regions.push_back({span_of(block), Arena::Large});
    for (const Extent* piece = block.place.pieces; piece != nullptr; piece = piece->next_piece) {
      stitched.insert(piece);
    }
  });
  for (const auto& [address, range] : allocator.extents.ranges()) {
    bool continues = false;
    for (const Extent* extent = range.edge->after; extent != nullptr; extent = extent->after) {
      const bool shown = extent->state != Extent::State::Vacant && !stitched.contains(extent);
      if (shown && !continues) found.regions.push_back({extent->span, extent->arena});
      if (shown) found.regions.back().span.end = extent->span.end;
      continues = shown;
    }
  }
  std::ranges::sort(found.regions, {}, &Region::span);
  std::ranges::sort(found.blocks, {}, &Survey::Entry::span);
  return found;
}

BlockPages pages_of(const Allocator& allocator, const Block& block, Address address) {
  const PageTable& pages = allocator.pages;
  const Span span{address, address + block.requested};
  if (const View* view = block.place.view) {
    return {pages.pages_in(*view->homes), span.begin - view->span.begin};
  }
  const Span whole{pages.floor(span.begin), pages.ceiling(span.end)};
  return {pages.pages_in({&whole, 1}), span.begin - whole.begin};
}

Span segment_of(const Allocator& allocator, const Block& block, Address address) {
  const Span own = span_of(block);
  if (!own.contains(address)) return {address, address + block.requested};
  if (allocator.backing.stitching()) return {address, own.end};
  return std::prev(allocator.extents.ranges().upper_bound(block.place.address))->second.span;
}

}  // namespace gpuheap
