#pragma once

#include "check/evidence.hpp"

namespace gpuheap::check {

// Finds blocks that are freed while another stream may still use them. PyTorch and CuPy reuse a
// block on its own stream only, so a program may free it first and wait later. Such a case stays
// open until there is work on a newer block of that stream, which could be the same memory.
class Races {
 public:
  Races(Order& order, Evidence& evidence) : order_(order), evidence_(evidence) {}

  void judge_free(const CheckedPtr& block, std::uint64_t newest_serial) {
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

  void judge_use(const Checked& block, const Track& user) {
    const auto cases = open_.find(block.own);
    if (cases == open_.end()) return;
    const Track* own = order_.find(block.own);
    std::erase_if(cases->second, [&](const Case& race) {
      const Moment moment = race.use.moment;
      if (own == nullptr || order_.precedes(moment, *own)) return true;
      if (block.serial <= race.newest_serial || order_.precedes(moment, user)) return false;
      report(race);
      return true;
    });
  }

  void drop_cases(TrackId of_blocks_on) { open_.erase(of_blocks_on); }
  void drop_cases() { open_.clear(); }

 private:
  struct Case {
    CheckedPtr block;
    Use use;
    std::uint64_t newest_serial = 0;  // At the free.
  };

  void report(const Case& race) {
    if (order_.host_may_know_of(race.use.moment)) return;
    const Checked& block = *race.block;
    evidence_.add({"race", &block, block.layout.span, race.use.site, {}, race.use.sure});
  }

  Order& order_;
  Evidence& evidence_;
  std::map<TrackId, std::vector<Case>> open_;  // By the block's own track.
};

}  // namespace gpuheap::check
