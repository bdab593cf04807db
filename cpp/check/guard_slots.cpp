#include "check/guard_slots.hpp"

#include "base/error.hpp"

namespace gpuheap::check {
namespace {

Span with_guards(Span slot) { return {slot.begin - kGranule, slot.end + kGranule}; }
Span without_guards(Span all) { return {all.begin + kGranule, all.end - kGranule}; }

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
    slot = create(size, memory_.pool.whole_ceiling(request));
  }
  if (slot) used_bytes_ += size;
  return slot;
}

std::optional<Span> GuardSlots::create(std::size_t size, std::size_t ceiling) {
  constexpr std::size_t kLargestPage = 64 * MiB;
  if (size > memory_.ledger.room(ceiling)) return std::nullopt;
  try {
    const Span reserved = memory_.pages.reserve(size + (2 * kGranule), PageStore::Owner::Hook);
    Rollback unreserve([&] { memory_.pages.unreserve(reserved); });
    const Span slot = without_guards(reserved);
    if (!memory_.pages.commit(slot, kLargestPage)) return std::nullopt;
    unreserve.dismiss();
    return slot;
  } catch (const OutOfMemory&) {
    return std::nullopt;  // Of addresses, or of mappings.
  }
}

void GuardSlots::give_back_slot_of(Span block) {
  const std::optional<Span> reserved =
      memory_.pages.reservation_around(block, PageStore::Owner::Hook);
  if (!reserved) return;
  const Span slot = without_guards(*reserved);
  spares_.emplace(slot.size(), slot);
  used_bytes_ -= slot.size();
  spare_bytes_ += slot.size();
}

void GuardSlots::release_spares(std::size_t bytes_to_keep) {
  while (spare_bytes_ > bytes_to_keep) {
    const Span slot = spares_.extract(std::prev(spares_.end())).mapped();
    spare_bytes_ -= slot.size();
    memory_.pages.unreserve(with_guards(slot));
  }
}

}  // namespace gpuheap::check
