#pragma once

#include "check/turns.hpp"

namespace gpuheap::check {

// Holds back a thread whose stream is running out of room for the checker's calls, so that a stream
// which is only slow loses none of them. One that stands still may be waiting for this very thread.
class Throttle {
 public:
  explicit Throttle(State& state) : state_(state) {}

  void await_room_on(Queue queue) {
    if (await(for_names_, queue)) await(for_tests_, queue);
  }

 private:
  using Place = std::pair<TrackId, std::uint32_t>;  // A stream, and the last mark that it reached.

  // The fields are under the state's lock.
  struct Limit {
    Progress::Room room;
    Seconds patience;
    std::map<TrackId, std::uint32_t> stood_at;
  };

  // Returns whether the stream was short of that room.
  bool await(Limit& limit, Queue queue) {
    std::optional<Place> start;
    const Seconds patience = state_.ask([&] {
      start = place_if_short(limit.room, queue);
      if (!start) return Seconds{};
      const auto known = limit.stood_at.find(start->first);
      const bool still_stands = known != limit.stood_at.end() && known->second == start->second;
      return still_stands ? Seconds{} : limit.patience;
    });
    if (patience == Seconds{}) return start.has_value();

    hold_thread(state_, patience, [&](bool too_late) {
      const std::optional<Place> now = place_if_short(limit.room, queue);
      if (too_late && now == start) note_standstill(limit, *start);
      return now.has_value();
    });
    return true;
  }

  std::optional<Place> place_if_short(Progress::Room room, Queue queue) {
    Track* track = state_.order.find(queue);
    if (track == nullptr || !state_.progress.is_short_of(room, *track)) return std::nullopt;
    return Place{track->now.track, state_.progress.last_stored(Progress::latest(*track))};
  }

  // A program that holds its streams does so again and again, so each wait in vain halves the next.
  static void note_standstill(Limit& limit, Place place) {
    constexpr Seconds kLeastPatience{0.02};
    limit.patience = std::max(limit.patience / 2, kLeastPatience);
    limit.stood_at[place.first] = place.second;
  }

  State& state_;
  Limit for_names_{Progress::Room::ForNames, Seconds{0.25}, {}};
  Limit for_tests_{Progress::Room::ForTests, kPatience, {}};
};

}  // namespace gpuheap::check
