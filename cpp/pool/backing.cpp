#include "pool/backing.hpp"

#include <bit>

#include "pool/page_backing.hpp"
#include "pool/segment_backing.hpp"

namespace gpuheap {
namespace {

// A page costs the same driver time whatever its size, and each free extent strands up to a page at
// either end. Pages that are a fixed share of the heap keep both costs in proportion.
constexpr std::size_t kPagesPerHeap = 256;
// Near the end of the device or the limit, what is stranded decides whether the job fits.
constexpr std::size_t kPagesPerRoom = 1024;
constexpr std::size_t kLargestPage = 16 * MiB;

}  // namespace

std::unique_ptr<Backing> Backing::make(BackingKind kind, Resources& resources, Extents& extents) {
  if (kind == BackingKind::Pages) return std::make_unique<PageBacking>(resources, extents);
  return std::make_unique<SegmentBacking>(resources, extents);
}

std::size_t Backing::page_size(Region region, std::size_t shortfall, std::size_t ceiling) const {
  if (region == Region::Small) return kGranule;
  const std::size_t share = (held(Region::Large) + shortfall) / kPagesPerHeap;
  if (share < 2 * kGranule) return kGranule;
  const std::size_t room =
      std::min(resources_.ledger.room(ceiling), resources_.driver.memory().free_bytes());
  return std::clamp(std::bit_floor(std::min(share, room / kPagesPerRoom)), kGranule, kLargestPage);
}

Extent* Backing::grow_into(Span vacant, const PlacementRequest& request, Region region,
                           std::size_t shortfall, const Take& take) {
  const std::size_t least = round_up(shortfall, kGranule);
  const std::size_t room = round_down(resources_.ledger.room(request.ceiling), kGranule);
  if (least > room) return nullptr;

  const std::size_t page = page_size(region, shortfall, request.ceiling);
  const std::size_t usual =
      std::min({round_up(vacant.begin + shortfall, page) - vacant.begin, room, vacant.size()});
  Extent* added = take(usual, page);
  if (added == nullptr && least < usual) added = take(least, page);
  if (added == nullptr) return nullptr;
  held_.in(region) += added->span.size();
  mapping_calls_at_growth_ = resources_.ledger.stats().mapping_calls;
  return &extents_.free(*added, request.cache, kClean);
}

}  // namespace gpuheap
