#pragma once

#include <deque>

#include "check/sweeps.hpp"

namespace gpuheap::check {

// The streams that may stand at a host function or a flag, and the marks that are queued behind it.
// A stream's queue is short. If marks filled it, the thread that is to release the stream could
// hang in a call that would have returned without the checker.
class HeldStreams {
 public:
  HeldStreams(Order& order, const Sweeps& sweeps) : order_(order), sweeps_(sweeps) {}

  // The track's latest work is such a function, or a wait for a flag.
  void add_hold(const Track& track) {
    constexpr std::size_t kBeyondAnyQueue = 4096;
    std::deque<Place>& holds = holds_[track.now.track];
    if (holds.size() == kBeyondAnyQueue) holds.pop_front();
    holds.push_back({track.now.tick, track.last_mark});
  }

  void add_mark(Track& track) {
    if (may_be_held(track)) track.held_marks.push_back(track.last_mark);
  }

  bool may_be_held(const Track& track) {
    if (holds_.empty()) return false;
    for (auto next = holds_.begin(); next != holds_.end();) {
      auto& [id, holds] = *next;
      while (!holds.empty() && is_passed(id, holds.front())) holds.pop_front();
      next = holds.empty() ? holds_.erase(next) : std::next(next);
    }
    return std::ranges::any_of(holds_, [&](const auto& each) {
      return order_.precedes({each.first, each.second.front().tick}, track);
    });
  }

  // Those that the stream has yet to reach, if it may be held.
  std::size_t count_marks(Track& track) {
    std::deque<std::uint32_t>& marks = track.held_marks;
    if (!marks.empty() && !may_be_held(track)) marks.clear();
    while (!marks.empty() && marks_beyond(track, marks.front()) >= 0) marks.pop_front();
    return marks.size();
  }

 private:
  struct Place {
    std::uint64_t tick = 0;
    std::uint32_t mark_before = 0;
  };

  [[nodiscard]] std::int32_t marks_beyond(const Track& track, std::uint32_t mark) const {
    if (!sweeps_.knows(*track.queue.device)) return 1;
    return static_cast<std::int32_t>(sweeps_.stored_by(*track.queue.device, track.now.track) -
                                     mark);
  }

  bool is_passed(TrackId id, Place hold) {
    const Track* track = order_.find(id);
    return track == nullptr || order_.known_done({id, hold.tick}) ||
           (track->last_mark != hold.mark_before && marks_beyond(*track, hold.mark_before) > 0);
  }

  Order& order_;
  const Sweeps& sweeps_;
  std::map<TrackId, std::deque<Place>> holds_;
};

}  // namespace gpuheap::check
