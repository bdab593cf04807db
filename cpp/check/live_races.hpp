#pragma once

#include "check/conflicts.hpp"
#include "check/host_signals.hpp"
#include "check/sampler.hpp"

namespace gpuheap::check {

// Two uses of a live block that nothing orders.
struct Meeting {
  CheckedPtr block;
  Use earlier;
  Use later;
  bool earlier_has_own_part = false;
  bool later_has_own_part = false;
  Ticket earlier_done;
  bool apart = false;  // Neither can have left a change in the other's footprint.
};
using Meetings = std::vector<Meeting>;

// Finds work on two streams that touches the same bytes of a live block in no certain order. Events
// and waits say which uses meet, and footprints say whether one of them writes.
class LiveRaces {
 public:
  LiveRaces(HostSignals& signals, Progress& progress, Sampler& sampler, Evidence& evidence,
            bool precise)
      : signals_(signals),
        progress_(progress),
        sampler_(sampler),
        evidence_(evidence),
        precise_(precise) {}

  // Adds the meetings that need footprints. Returns whether there are others besides, whose work
  // may run at the same time as this use.
  bool meet(const CheckedPtr& block, const Use& use, const Track& track, Meetings& meetings) {
    bool has_company = false;
    for (const Use& earlier : block->uses) {
      if (earlier.moment.track == use.moment.track || earlier.is_past ||
          !block->layout.span.contains(earlier.pointer) ||
          !signals_.is_unordered(earlier.moment, track)) {
        continue;
      }
      const bool may_conflict = !only_reads(earlier) || !only_reads(use);
      if (may_conflict && !is_a_librarys_business(earlier.author, use.author)) {
        if (needs_footprints(block, earlier, use, meetings)) continue;
      }
      has_company |= may_still_write(earlier);
      if (!only_reads(use) && is_being_sampled(earlier)) earlier.footprint->ran_beside(nullptr);
    }
    return has_company;
  }

  // These three follow the queuing of the later work, with `later_done` at its end.
  void note_who_is_done(Meetings& meetings) const {
    for (Meeting& each : meetings) each.apart |= progress_.has_reached(each.earlier_done);
  }

  [[nodiscard]] bool may_yet_go_first(const Meeting& meeting) const {
    const FootprintPtr& earlier = meeting.earlier.footprint;
    return !meeting.apart && earlier != nullptr && progress_.has_yet_to_reach(earlier->begun);
  }

  void admit(Meetings& meetings, const Ticket& later_done) {
    for (Meeting& each : meetings) {
      if (!each.apart && !(progress_.has_reached(later_done) && may_yet_go_first(each))) {
        Footprint* earlier = each.earlier.footprint.get();
        Footprint* later = each.later.footprint.get();
        if (earlier != nullptr) earlier->ran_beside(later);
        if (later != nullptr) later->ran_beside(earlier);
      }
      undecided_.push_back(std::move(each));
    }
    meetings.clear();
    decide();
  }

  // Judges the meetings whose footprints have arrived.
  void decide() {
    std::erase_if(undecided_, [&](const Meeting& each) {
      return !is_being_sampled(each.earlier) && !is_being_sampled(each.later) && judge(each, true);
    });
  }

  // What no later meeting has settled is reported as a suspicion.
  void conclude() {
    for (const Meeting& each : std::exchange(undecided_, {})) judge(each, /*finally=*/true);
    for (auto& [key, known] : cases_) {
      const std::optional<Meeting> open = std::exchange(known.unsampled, std::nullopt);
      if (!open || known.is_settled) continue;
      if (seems_to_read(open->earlier) && seems_to_read(open->later)) continue;
      report("unsampled-race", *open, /*sure=*/false);
    }
  }

 private:
  // All the meetings of two places in the program, on the blocks from a third.
  struct Case {
    int launches_examined = 0;
    Moment last_examined;
    bool is_settled = false;
    bool is_proved = false;
    std::optional<Meeting> unsampled;
  };

  Case& case_of(const Checked& block, const Use& earlier, const Use& later) {
    return cases_[{earlier.site, later.site, block.allocated_at}];
  }

  // A launch that left its block as it was whenever it was sampled gives no cause for suspicion.
  // If it was never sampled on this block, the other blocks that it had in that place speak for it.
  [[nodiscard]] bool seems_to_read(const Use& use) const {
    if (use.is_copy) return only_reads(use);
    for (const Footprint* known : {use.footprint.get(), use.precedent.get()}) {
      if (known != nullptr && known->stage == Footprint::Stage::Taken) return known->is_unchanged();
    }
    return use.slot && sampler_.has_only_read({use.site, *use.slot});
  }

  static bool is_being_sampled(const Use& use) {
    return use.footprint != nullptr && use.footprint->stage == Footprint::Stage::Pending;
  }

  [[nodiscard]] bool may_still_write(const Use& use) const {
    return !only_reads(use) && !(use.footprint && progress_.has_reached(use.footprint->ended));
  }

  // Streams that share weights meet in every step, so a case is examined only so often.
  bool needs_footprints(const CheckedPtr& block, const Use& earlier, const Use& later,
                        Meetings& meetings) {
    constexpr int kMostExamined = 16;
    Case& known = case_of(*block, earlier, later);
    const bool is_same_launch = known.last_examined == later.moment;
    const bool is_due = precise_ || is_same_launch || known.launches_examined < kMostExamined;
    if (!is_due && !earlier.is_copy && !later.is_copy) return false;
    Meeting meeting{block, earlier, later, has_own_part(*block, earlier),
                    has_own_part(*block, later)};
    if (judge(meeting, /*finally=*/earlier.is_copy && later.is_copy)) return false;
    if (!is_due || known.is_proved) return false;
    if (!is_same_launch) ++known.launches_examined;
    known.last_examined = later.moment;

    if (!earlier.is_copy && earlier.footprint == nullptr) sampler_.ask_for(earlier.site);
    meeting.apart = only_reads(later) || !may_still_write(earlier);
    if (!meeting.apart) {
      meeting.earlier_done = earlier.footprint != nullptr
                                 ? earlier.footprint->ended
                                 : progress_.mark_from_afar(earlier.moment.track);
    }
    meetings.push_back(std::move(meeting));
    return true;
  }

  static bool has_own_part(const Checked& block, const Use& of) {
    return std::ranges::any_of(block.uses, [&](const Use& use) {
      if (use.moment.track != of.moment.track) return false;
      if (use.is_copy) return use.rows.size() < block.layout.span.size();
      if (use.footprint == nullptr || !use.footprint->shows_writes()) return false;
      const auto& windows = use.footprint->windows;
      return windows.front().changed == 0 || windows.back().changed == 0;
    });
  }

  // False if that takes more than is known so far.
  bool judge(const Meeting& meeting, bool finally) {
    const Span span = meeting.block->layout.span;
    const Use& earlier = meeting.earlier;
    const Use& later = meeting.later;
    // Footprints have arrived since the meeting, and uses have gone.
    const Conflict by_earlier = conflict_with_writer(
        earlier, later, span, meeting.later_has_own_part || has_own_part(*meeting.block, later));
    const Conflict by_later =
        conflict_with_writer(later, earlier, span,
                             meeting.earlier_has_own_part || has_own_part(*meeting.block, earlier));
    const Conflict conflict = std::max(by_earlier, by_later);
    if (!finally && conflict != Conflict::Sure) return false;

    Case& known = case_of(*meeting.block, earlier, later);
    if (conflict == Conflict::Unsampled) {
      if (earlier.touches && later.touches && !known.is_settled) known.unsampled = meeting;
      return true;
    }
    known.is_settled = true;
    known.unsampled.reset();
    known.is_proved |= conflict == Conflict::Sure;
    if (conflict != Conflict::None) {
      const char* what = by_earlier == conflict ? "race-with-write" : "write-in-race";
      report(what, meeting, conflict == Conflict::Sure);
    }
    return true;
  }

  void report(const char* what, const Meeting& meeting, bool sure) {
    const Checked& block = *meeting.block;
    evidence_.add(
        {what, &block, block.layout.span, meeting.later.site, {}, sure, meeting.earlier.site});
  }

  HostSignals& signals_;
  Progress& progress_;
  Sampler& sampler_;
  Evidence& evidence_;
  bool precise_;
  std::map<std::tuple<CallSiteId, CallSiteId, StackId>, Case> cases_;
  Meetings undecided_;
};

}  // namespace gpuheap::check
