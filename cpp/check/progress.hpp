#pragma once

#include "check/rounds.hpp"
#include "check/sweeps.hpp"

namespace gpuheap::check {

// How far a stream has come, told by numbers that it stores to host memory. Reading them takes no
// call to the driver, so it is safe during a capture and after a fault.
//
// Only so many marks and sweeps may be ahead of a stream. Any stream may be waiting for the calling
// thread, in a host function or in a kernel that polls. If the checker filled its short queue, that
// thread would hang in a call that returns at once without the checker.
class Progress {
 public:
  // How many may be ahead. Marks that only tell one launch from the next give way first.
  enum class Room : std::uint8_t { ForNames = 96, ForTests = 160 };

  Progress(Order& order, StreamRounds& rounds, Sweeps& sweeps, Coverage& coverage)
      : order_(order), rounds_(rounds), sweeps_(sweeps), coverage_(coverage) {}

  bool is_short_of(Room room, Track& track) {
    constexpr std::size_t kForOneLaunch = 8;
    return has_calls_ahead(track, static_cast<std::size_t>(room) - kForOneLaunch);
  }

  bool has_room_for_names(Track& track) {
    return !has_calls_ahead(track, static_cast<std::size_t>(Room::ForNames));
  }

  // Whoever is refused leaves a test out, so the verdict must say so.
  bool has_room(Track& track) {
    const bool is_crowded = has_calls_ahead(track, static_cast<std::size_t>(Room::ForTests));
    coverage_.fell_behind |= is_crowded;
    return !is_crowded;
  }

  // The sweeps count as ahead until the stream has reached the mark before them.
  void send(const Batch& batch, Track& track) {
    const std::size_t launches = sweeps_.send(batch, track.queue);
    track.calls_ahead.insert(track.calls_ahead.end(), launches, track.last_mark);
  }

  Ticket mark_if_room(Track& track) {
    return track.ends_in_mark || has_room(track) ? mark(track) : Ticket{};
  }

  [[nodiscard]] bool can_mark(const Track& track) const {
    return !track.is_foreign && sweeps_.knows(*track.queue.device);
  }

  // The end of a stream that the calling thread is queuing work on. A stream that refuses the store
  // is left alone from then on, and the program's own next call reports a context that is lost.
  Ticket mark(Track& track) {
    if (!can_mark(track)) return {};
    if (!track.ends_in_mark) {
      ignoring_errors([&] {
        sweeps_.store(track, ++last_number_);
        track.last_mark = last_number_;
        track.ends_in_mark = track.unfenced = true;
        track.calls_ahead.push_back(last_number_);
      });
    }
    track.is_foreign = !track.ends_in_mark;
    return track.is_foreign ? Ticket{} : latest(track);
  }

  // The end of any stream.
  Ticket mark_from_afar(TrackId id) {
    Track* track = order_.find(id);
    if (track == nullptr || track->calls_under_way > 0) return {};
    if (track->ends_in_mark) return latest(*track);
    // A store on the default stream would order the blocking streams among themselves.
    const bool is_harmless =
        track->can_be_named() && !rounds_.capturing() && !order_.has_blocking_followers(*track);
    return is_harmless ? mark_if_room(*track) : Ticket{};
  }

  static Ticket latest(const Track& track) {
    return {track.queue.device, track.now.track, track.last_mark};
  }

  [[nodiscard]] bool is_valid(const Ticket& ticket) const {
    return ticket.device != nullptr && sweeps_.knows(*ticket.device);
  }

  [[nodiscard]] bool has_reached(const Ticket& ticket) const {
    return is_valid(ticket) && static_cast<std::int32_t>(last_stored(ticket) - ticket.number) >= 0;
  }

  [[nodiscard]] bool has_yet_to_reach(const Ticket& ticket) const {
    return is_valid(ticket) && !has_reached(ticket);
  }

  // By the stream of a valid ticket.
  [[nodiscard]] std::uint32_t last_stored(const Ticket& ticket) const {
    return sweeps_.stored_by(*ticket.device, ticket.track);
  }

 private:
  // Whether the stream has yet to reach that many. Its number is read only if that could be so.
  bool has_calls_ahead(Track& track, std::size_t count) const {
    std::deque<std::uint32_t>& marks = track.calls_ahead;
    if (marks.size() < count) return false;
    while (!marks.empty() &&
           !has_yet_to_reach({track.queue.device, track.now.track, marks.front()})) {
      marks.pop_front();
    }
    return marks.size() >= count;
  }

  Order& order_;
  StreamRounds& rounds_;
  Sweeps& sweeps_;
  Coverage& coverage_;
  std::uint32_t last_number_ = 0;
};

}  // namespace gpuheap::check
