#pragma once

#include <chrono>

#include "check/waits.hpp"

namespace gpuheap::check {

// Holds the calling thread until streams have come to their marks. So two pieces of work that share
// a block run one after the other, and each footprint shows its own work alone. The host waits, and
// only briefly: a wait on the device could never end, since the one stream may be waiting for the
// other, or for the calling thread.
class Turns {
 public:
  explicit Turns(State& state, Seconds patience = Seconds{0.25})
      : state_(state), patience_(patience) {}

  void await(const std::vector<Ticket>& tickets) {
    const auto deadline = std::chrono::steady_clock::now() + patience_;
    for (Backoff backoff;;) {
      const bool too_late = std::chrono::steady_clock::now() >= deadline;
      if (!state_.ask([&] { return must_wait_for(tickets, too_late); })) return;
      // See `State::Lock` for why the GIL is kept where no stream can need it.
      std::optional<Waiting> without_gil;
      if (state_.kind == DriverKind::Host || state_.streams_call_host) without_gil.emplace();
      backoff.pause();
    }
  }

 private:
  bool must_wait_for(const std::vector<Ticket>& tickets, bool too_late) {
    constexpr int kMostTimeOuts = 40;
    const Progress& progress = state_.progress;
    bool must_wait = false;
    for (const Ticket& ticket : tickets) {
      if (!progress.has_yet_to_reach(ticket)) continue;
      const std::pair place(ticket.track, progress.last_stored(ticket));
      if (too_late) stalled_at_.insert(place);
      must_wait |= !stalled_at_.contains(place);
    }
    return must_wait && std::cmp_less(stalled_at_.size(), kMostTimeOuts);
  }

  State& state_;
  Seconds patience_;
  std::set<std::pair<TrackId, std::uint32_t>> stalled_at_;  // Under the state's lock.
};

}  // namespace gpuheap::check
