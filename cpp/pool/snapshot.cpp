#include "pool/snapshot.hpp"

#include <unordered_set>

namespace gpuheap {
namespace {

Span span_of(const Block& block) { return {block.place.address, block.place.address + block.size}; }

Snapshot::Overhead overhead_of(const Resources& resources) {
  const std::vector<StreamState*>& streams = resources.timeline.streams();
  Snapshot::Overhead sum{.mapped_pages = resources.pages.table().count(),
                         .streams = streams.size()};
  for (const auto& [span, owner] : resources.pages.reservations()) sum.address_bytes += span.size();
  for (const auto& [homes, alias] : resources.pages.aliases().all()) {
    sum.address_bytes += alias.span.size();
    sum.mapped_pages += alias.pages;
  }
  for (const StreamState* stream : streams) sum.fences += stream->fences.size();
  return sum;
}

}  // namespace

Snapshot take_snapshot(const Resources& resources, const Pool& pool) {
  Snapshot found{.overhead = overhead_of(resources)};
  std::unordered_set<const Extent*> stitched;
  pool.blocks().for_each([&](const Block& block) {
    if (block.state == Block::State::Recent || block.state == Block::State::Named) return;
    found.blocks.push_back(
        {span_of(block), std::min(block.requested, block.size), block.stream(), block.live()});
    if (block.place.alias == nullptr) return;
    found.segments.push_back({span_of(block), Region::Large});
    for (const Extent* piece = block.place.pieces; piece != nullptr; piece = piece->next_piece) {
      stitched.insert(piece);
    }
  });
  for (const auto& [address, range] : pool.extents().ranges()) {
    bool continues = false;
    for (const Extent* extent = range.edge->after; extent != nullptr; extent = extent->after) {
      const bool shown = extent->state != Extent::State::Vacant && !stitched.contains(extent);
      if (shown && !continues) found.segments.push_back({extent->span, extent->region});
      if (shown) found.segments.back().span.end = extent->span.end;
      continues = shown;
    }
  }
  std::ranges::sort(found.segments, {}, &Segment::span);
  std::ranges::sort(found.blocks, {}, &Snapshot::Entry::span);
  return found;
}

}  // namespace gpuheap
