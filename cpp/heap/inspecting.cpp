#include "heap/inspecting.hpp"

#include "heap/locked_heap.hpp"
#include "pool/validate.hpp"

namespace gpuheap {

Location locate(Heap& heap, Address any_address) {
  using enum Location::Kind;
  const LockedHeap locked(heap);
  HeapMemory* memory = locked.memory_if_any();
  if (memory == nullptr) return {};
  if (const auto* block = memory->pool.find_around(any_address)) {
    const bool usable = block->live() && any_address >= block->address && !locked.state().retired;
    return usable ? Location{Block, block->bytes(), block->library, block->serial}
                  : Location{Unused};
  }
  const PageStore& pages = memory->pages;
  const Span byte{any_address, any_address + 1};
  if (const auto range = pages.reservation_around(byte, PageStore::Owner::Program)) {
    for (const Span stretch : pages.table().committed(*range)) {
      if (stretch.contains(any_address)) return {PrivatePages, stretch};
    }
  }
  return {pages.covers(any_address) ? Unused : Elsewhere};
}

BlockPages find_pages(Heap& heap, Address block,
                      const std::function<void(PageStore&, std::span<const Page>)>& use) {
  if (!heap.stitching()) throw Error("A heap of plain segments has no pages to export.");
  LockedHeap locked(heap);
  PageStore& pages = locked.memory().pages;
  const Block* live = locked.find_live(block);
  if (live == nullptr) throw_no_block(block);
  const PageTable& table = pages.table();
  BlockPages found;
  if (const Alias* alias = live->place.alias) {
    found = {table.pages_in(*alias->homes), block - alias->span.begin};
  } else {
    const Span whole{table.floor(block), table.ceiling(live->bytes().end)};
    found = {table.pages_in({&whole, 1}), block - whole.begin};
  }
  if (use) use(pages, found.pages);
  return found;
}

std::optional<Span> find_segment(Heap& heap, Address block) {
  LockedHeap locked(heap);
  const Backing& backing = locked.memory().pool.backing();
  const Block* live = locked.find_live(block);
  if (live == nullptr) return std::nullopt;
  const Span place{live->place.address, live->place.address + live->size};
  return place.contains(block) ? backing.allocation_around({block, place.end}) : live->bytes();
}

Usage usage(Heap& heap) {
  const LockedHeap locked(heap);
  const HeapMemory* memory = locked.memory_if_any();
  if (memory == nullptr) return {};
  const Backing& backing = memory->pool.backing();
  const OutsideUse& outside = memory->ledger.outside_use();
  const std::size_t pooled = backing.held(Region::Small) + backing.held(Region::Large);
  const std::size_t live = memory->ledger.stats().live_bytes - outside.live_bytes;
  return {pooled - std::min(pooled, live), memory->pages.held_outside_pools(), outside};
}

std::size_t held_for_others(Heap& heap, Library library) {
  return LockedHeap(heap).memory().pool.held_for_others(library);
}

Snapshot take_snapshot(Heap& heap) { return take_snapshot(LockedHeap(heap).memory().pool); }

void validate(Heap& heap) {
  LockedHeap locked(heap);
  validate(locked.memory(), {&locked.memory().pool});
}

}  // namespace gpuheap
