#include "spill/watching.hpp"

#include "runtime/runtime.hpp"
#include "spill/coming_back.hpp"
#include "spill/survey.hpp"

namespace gpuheap::spill {
namespace {

// In passes over the link. A page that is fetched has to leave again before the next peak, and a
// kernel that streams must stay below that cost even if it was timed while the link was busy. A
// trade also sends another page away, which will have to come back.
constexpr double kWorthFetching = 1.4 * kPassesOfARoundTrip;
constexpr double kWorthATrade = 5;

std::vector<Use*> uses_named(BlockUses& uses, std::span<const Address> words) {
  std::vector<Use*> named;
  for (const Address word : words) {
    if (Use* use = word >= kGranule ? uses.around(word) : nullptr) named.push_back(use);
  }
  std::ranges::sort(named);
  named.erase(std::ranges::unique(named).begin(), named.end());
  return named;
}

void count_access(BlockUses& uses, const Access& access) {
  uses.tick();
  for (Use* use : uses_named(uses, access.words)) {
    const bool goes_on = std::exchange(use->latest_series, access.series) == access.series &&
                         access.series != 0 && use->idle(uses.now()) == 1;
    use->touch(uses.now(), goes_on ? 0 : access.passes);
  }
}

// A young block will be freed before the next peak, so it costs nothing to have it back. An old one
// would be in the way then, and a single pass is cheaper in place.
Fetched fetch_operands(LockedHeap& heap, const Access& access) {
  HeapMemory& memory = heap.memory();
  SpillState& state = *memory.spill_state;
  const Tick period = state.episode->period;
  const auto is_wanted = [&](const Use& use) {
    const bool is_young = use.born && state.uses.now() - *use.born <= period;
    return access.passes >= kWorthFetching || (is_young && access.passes >= 1);
  };
  std::vector<Use*> named = uses_named(state.uses, access.words);
  std::erase_if(named, [&](const Use* use) { return !is_wanted(*use); });
  if (std::ranges::none_of(named, &Use::spilled_bytes)) return Fetched::Nothing;
  std::set<std::uint64_t> serials;
  for (const Use* use : named) {
    const Block* block = heap.find_live(use->span.begin);
    if (block == nullptr) continue;
    for_each_page(memory.pages.table(), *block,
                  [&](Address, const Page& page, std::size_t) { serials.insert(page.serial); });
  }
  return fetch(heap, serials,
               access.passes >= kWorthATrade ? Fetch::EvenByTrade : Fetch::IntoFreeRoom);
}

void before_work_on(Heap& heap, const Access& access, Operands& operands) {
  LockedHeap locked(heap);
  SpillState* state = state_in_episode(locked);
  if (state == nullptr) return;
  count_access(state->uses, access);
  if (state->uses.now() >= state->episode->next_review) review(locked);
  if (state_in_episode(locked) == nullptr || locked.memory().ledger.stats().spilled_bytes == 0)
    return;
  if (access.may_fetch)
    operands.needed_a_trade |= fetch_operands(locked, access) == Fetched::ByTrade;
  for (const Use* use : uses_named(locked.memory().spill_state->uses, access.words)) {
    operands.bytes += use->span.size();
    operands.spilled_bytes += use->spilled_bytes;
  }
}

}  // namespace

std::atomic<int> episodes{0};

Operands before_work(const Access& access) noexcept {
  Operands operands;
  for (const auto heaps = runtime().heaps(); const auto& heap : *heaps) {
    ignoring_errors([&] { before_work_on(*heap, access, operands); });
  }
  return operands;
}

}  // namespace gpuheap::spill
