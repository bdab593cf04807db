#pragma once

#include "check/waits.hpp"

namespace gpuheap::check {

// Keeps a thread in the call that it is making, while `must_wait` says so. That runs under the
// lock, and is told when its turn is the last.
void hold_thread(State& state, Seconds patience, const auto& must_wait) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  state.run([&] { state.compare_before_a_wait(); });
  for (Backoff backoff;;) {
    const bool too_late = std::chrono::steady_clock::now() >= deadline;
    if (!state.ask([&] { return must_wait(too_late); }) || too_late) return;
    // See `State::Lock` for why the GIL is kept where no stream can need it.
    std::optional<Waiting> without_gil;
    if (state.kind == DriverKind::Host || state.streams_call_host) without_gil.emplace();
    backoff.pause();
  }
}

// Lets two pieces of work that share a block run one after the other, so that each footprint shows
// its own work alone. The host waits, and only briefly: a wait on the device could never end, since
// the one stream may be waiting for the other, or for the calling thread.
class Turns {
 public:
  explicit Turns(State& state) : state_(state) {}

  void await(const std::vector<Ticket>& tickets) {
    hold_thread(state_, Seconds{0.25},
                [&](bool too_late) { return must_wait_for(tickets, too_late); });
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
  std::set<std::pair<TrackId, std::uint32_t>> stalled_at_;  // Under the state's lock.
};

}  // namespace gpuheap::check
