#include "check/races.hpp"

namespace gpuheap::check {

void Races::judge_free(const CheckedPtr& block, std::uint64_t newest_serial) {
  if (order_.find(block->own) == nullptr) return;
  const auto is_covered = [&](const Use& use, TrackId waited_for) {
    Track* track = order_.find(waited_for);
    if (track == nullptr) return use.moment.track == waited_for;
    order_.join_implicitly(*track);
    return order_.precedes(use.moment, *track);
  };
  for (const Use& use : block->uses) {
    const auto covers = [&](TrackId track) { return is_covered(use, track); };
    if (covers(block->own) || std::ranges::any_of(block->declared, covers)) continue;
    if (caches_by_stream(block->library)) {
      open_[block->own].push_back({block, use, newest_serial});
    } else {
      report({block, use});
    }
  }
}

void Races::judge_use(const Checked& block, const Track& user) {
  const auto cases = open_.find(block.own);
  if (cases == open_.end()) return;
  const Track* own = order_.find(block.own);
  std::erase_if(cases->second, [&](const Case& race) {
    if (own == nullptr || order_.precedes(race.use.moment, *own)) return true;
    if (block.serial <= race.newest_serial || order_.precedes(race.use.moment, user)) return false;
    report(race);
    return true;
  });
}

void Races::report(const Case& race) {
  evidence_.add({.what = "race",
                 .block = race.block.get(),
                 .bytes = race.block->layout.span,
                 .culprit = race.use.deed,
                 .sure = race.use.sure});
}

}  // namespace gpuheap::check
