#pragma once

#include <chrono>
#include <thread>

#include "check/progress.hpp"

namespace gpuheap::check {

// The order that a program gets by other means than events and waits. A stream can call a host
// function or store a flag, and nothing says whether the program listens. So work counts as known
// to the program once its stream has come to such a signal, and not before. That excuses a race,
// and never decides when poison is written.
class HostSignals {
 public:
  HostSignals(Order& order, Progress& progress) : order_(order), progress_(progress) {}

  void will_store(Track& track) {
    order_.advance(track);
    collect();
    track.ends_in_mark = false;
    Ticket ticket;
    if (!streams_await_flags_) {
      // An earlier mark excuses more than it should, and never less.
      ticket = progress_.has_room(track) ? progress_.mark(track) : Progress::latest(track);
    }
    track.ends_in_mark = false;
    if (ticket.device == nullptr) return tell(order_.clock_of(track));
    pending_[ticket.track].emplace_back(ticket, order_.clock_of(track));
  }

  // A function that runs at once would excuse the program that does not wait for it. So the first
  // from each place is held back for a moment.
  void delay_first_call(const Track& track, StackId stack) {
    constexpr std::size_t kMostDelays = 32;
    if (delayed_.size() < kMostDelays && progress_.can_mark(track) &&
        delayed_.insert(stack).second) {
      const auto delay = [] { std::this_thread::sleep_for(std::chrono::milliseconds(20)); };
      ignoring_errors([&] { track.queue.device->streams().call(track.queue.stream, delay); });
    }
  }

  // The stream runs a function that cannot be seen into, or waits for a flag. Either lets the
  // program fill memory in time for the work that follows.
  void host_may_act_at(Moment moment) {
    std::erase_if(
        acts_, [&](const auto& each) { return order_.known_done({each.first, each.second.last}); });
    acts_.try_emplace(moment.track, Ticks{moment.tick}).first->second.last = moment.tick;
  }

  void may_be_known(const Track& track) { tell(order_.clock_of(track)); }
  void destroyed_may_be_known() { tell(order_.of_destroyed()); }
  void all_may_be_known() {
    for (const auto& [id, track] : order_.tracks()) may_be_known(track);
    destroyed_may_be_known();
  }

  // The stream waits for a flag, or for an event that a graph records, so it may follow any work.
  void has_hidden_order(const Track& track) {
    streams_await_flags_ = true;
    hidden_.insert(track.now.track);
    host_may_act_at(track.now);
    tell_all();
    all_may_be_known();
  }

  void tell_all() {
    for (const auto& [id, signals] : std::exchange(pending_, {})) tell(signals.back().second);
  }

  [[nodiscard]] bool any_pending() const { return !pending_.empty(); }
  [[nodiscard]] bool is_hidden(TrackId track) const { return hidden_.contains(track); }

  bool may_know_of(Moment moment) {
    collect();
    return is_hidden(moment.track) ||
           (moment.track < told_.size() && told_[moment.track] >= moment.tick);
  }

  // Whether nothing at all puts `earlier` before the next work on `later`.
  bool is_unordered(Moment earlier, const Track& later) {
    return !order_.precedes(earlier, later) && !is_hidden(later.now.track) && !may_know_of(earlier);
  }

  [[nodiscard]] bool host_may_act_before(const Track& track) const {
    return std::ranges::any_of(acts_, [&](const auto& each) {
      const auto& [id, ticks] = each;
      const std::uint64_t earliest = std::max(ticks.first, order_.last_known_done(id) + 1);
      return earliest <= ticks.last && order_.precedes({id, earliest}, track);
    });
  }

 private:
  struct Ticks {
    std::uint64_t first = 0;
    std::uint64_t last = 0;
  };

  // Unlike a `Clock`, this keeps what is done. A copy is judged just after the wait for it.
  void tell(const Clock& clock) {
    for (const auto [track, tick] : clock) {
      if (track >= told_.size()) told_.resize(track + 1);
      told_[track] = std::max(told_[track], tick);
    }
  }

  void collect() {
    for (auto next = pending_.begin(); next != pending_.end();) {
      auto& signals = next->second;
      for (; !signals.empty() && !progress_.has_yet_to_reach(signals.front().first);
           signals.pop_front()) {
        tell(signals.front().second);
      }
      next = signals.empty() ? pending_.erase(next) : std::next(next);
    }
  }

  Order& order_;
  Progress& progress_;
  std::map<TrackId, std::deque<std::pair<Ticket, Clock>>> pending_;
  std::vector<std::uint64_t> told_;  // By track, the last tick that the program may know of.
  std::map<TrackId, Ticks> acts_;
  std::set<TrackId> hidden_;
  std::set<StackId> delayed_;
  bool streams_await_flags_ = false;
};

}  // namespace gpuheap::check
