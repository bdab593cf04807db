#include "heap/guard_slots.hpp"

#include "base/error.hpp"

namespace gpuheap {
namespace {

Span with_guards(Span slot) { return {slot.begin - kGranule, slot.end + kGranule}; }

}  // namespace

std::optional<Span> GuardSlots::take(const Request& request) {
  constexpr std::size_t kSparesInAnyCase = 64 * MiB;
  const std::size_t size = round_up(request.nbytes, kGranule);
  std::optional<Span> slot;
  if (const auto spare = spares_.extract(size)) {
    slot = spare.mapped();
    spare_bytes_ -= size;
  } else if (request.effort != Effort::Reuse) {
    release_spares(std::max(kSparesInAnyCase, used_bytes_));
    slot = create(size, allocator_.whole_ceiling(request));
  }
  if (slot) used_bytes_ += size;
  return slot;
}

std::optional<Span> GuardSlots::create(std::size_t size, std::size_t ceiling) {
  constexpr std::size_t kLargestPage = 64 * MiB;
  if (size > allocator_.ledger.room(ceiling)) return std::nullopt;
  try {
    const Address begin = allocator_.driver.memory().reserve(size + (2 * kGranule)) + kGranule;
    const Span slot{begin, begin + size};
    Rollback unreserve([&] { allocator_.driver.memory().unreserve(with_guards(slot)); });
    if (!allocator_.pages.commit(slot, kLargestPage)) return std::nullopt;
    unreserve.dismiss();
    allocator_.private_ranges.insert(with_guards(slot));
    return slot;
  } catch (const OutOfMemory&) {
    return std::nullopt;  // Of addresses, or of mappings.
  }
}

void GuardSlots::give_back(Span slot) {
  spares_.emplace(slot.size(), slot);
  used_bytes_ -= slot.size();
  spare_bytes_ += slot.size();
}

void GuardSlots::release_spares(std::size_t bytes_to_keep) {
  while (spare_bytes_ > bytes_to_keep) {
    const Span slot = spares_.extract(std::prev(spares_.end())).mapped();
    spare_bytes_ -= slot.size();
    allocator_.pages.release_range(with_guards(slot));
    allocator_.private_ranges.erase(with_guards(slot));
  }
}

}  // namespace gpuheap
