#include "check/blocks.hpp"

#include "heap/inspecting.hpp"

namespace gpuheap::check {

std::array<Span, 2> ends_of(Span span, std::size_t each) {
  if (span.size() <= 2 * each) return {span};
  return {Span{span.begin, span.begin + each}, Span{span.end - each, span.end}};
}

void Checked::begin_next_life() {
  const auto emptied = [](auto& list) {  // The list keeps its capacity.
    list.clear();
    return std::move(list);
  };
  *this = {.heap = heap,
           .layout = layout,
           .uses = emptied(uses),
           .given_to = emptied(given_to),
           .last_work = emptied(last_work)};
}

// On the host only touched pages cost memory. Programs count on that for huge arrays.
std::array<Span, 2> Checked::parts_for_poison() const {
  return ends_of(layout.span, kind_of(driver()) == DriverKind::Host ? 128 * MiB : kUnlimited);
}

Span guarded_pages(const Layout& layout) {
  if (layout.guard_mode != GuardMode::GuardAfter && layout.guard_mode != GuardMode::GuardBefore)
    return {};
  return {round_down(layout.span.begin, kGranule), round_up(layout.span.end, kGranule)};
}

void Blocks::add(const CheckedPtr& block) {
  const Layout& layout = block->layout;
  const auto added = by_room_.emplace_hint(make_way(layout.room), layout.room.begin, block);
  by_start_.insert(layout.span.begin, added->second);
  for (Address at = round_down(layout.room.begin, kDistrict); at < layout.room.end;
       at += kDistrict) {
    has_had_blocks_[at / kDistrict % has_had_blocks_.size()] = true;
  }
}

Blocks::Rooms::iterator Blocks::make_way(Span reused) {
  const auto next = by_room_.lower_bound(reused.end);
  while (next != by_room_.begin() && std::prev(next)->second->layout.room.overlaps(reused)) {
    erase(std::prev(next));
  }
  return next;
}

void Blocks::erase(Rooms::iterator block) {
  by_start_.erase(block->second->layout.span.begin);
  by_room_.erase(block);
}

void Blocks::remove(const Checked& block) {
  const CheckedPtr* found = by_start_.find(block.layout.span.begin);
  if (found != nullptr && found->get() == &block) erase(by_room_.find(block.layout.room.begin));
}

void Blocks::give_back(const CheckedPtr& gone, Release how) {
  constexpr std::size_t kMostRemembered = 4096;
  release_padded(*gone->heap, gone->layout.span.begin, how);
  gone_.emplace_back(gone);
  if (gone_.size() <= kMostRemembered) return;
  if (const CheckedPtr oldest = gone_.front().lock()) remove(*oldest);
  gone_.pop_front();
}

void Blocks::forget(const Heap& heap) {
  std::erase_if(by_room_, [&](const auto& entry) {
    if (entry.second->heap != &heap) return false;
    by_start_.erase(entry.second->layout.span.begin);
    entry.second->heap = nullptr;
    entry.second->stage = Stage::Gone;
    return true;
  });
}

CheckedPtr Blocks::around(Address address) {
  const CheckedPtr* found = last_around(address);
  return found == nullptr || has_new_owner(**found, address) ? nullptr : *found;
}

const CheckedPtr* Blocks::last_around(Address address) {
  if (!has_had_blocks_[address / kDistrict % has_had_blocks_.size()]) return nullptr;
  if (const CheckedPtr* found = by_start_.find(address)) return found;
  const auto after = by_room_.upper_bound(address);
  if (after == by_room_.begin()) return nullptr;
  const CheckedPtr& block = std::prev(after)->second;
  return block->layout.room.contains(address) ? &block : nullptr;
}

// The addresses of a block that is gone may have an owner that the checker never heard of.
bool Blocks::has_new_owner(const Checked& block, Address address) {
  return block.stage == Stage::Gone && locate(*block.heap, address).kind != Location::Kind::Unused;
}

CheckedPtr Blocks::guarded_by(Address address) {
  const Address reach = address + (2 * kGranule);
  for (auto next = by_room_.upper_bound(reach); next != by_room_.begin();) {
    const CheckedPtr& block = (--next)->second;
    const Span pages = guarded_pages(block->layout);
    if (block->layout.room.end + (2 * kGranule) < address) break;
    if (pages.size() == 0 || block->stage == Stage::Gone) continue;
    if (Span{pages.begin - kGranule, pages.end + kGranule}.contains(address)) return block;
  }
  return nullptr;
}

}  // namespace gpuheap::check
