#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <unordered_map>

#include "base/calling_thread.hpp"
#include "check/cuda/call.hpp"
#include "check/per_thread.hpp"
#include "record/work_observer.hpp"

namespace gpuheap::check {

using TrackId = std::uint32_t;
inline constexpr TrackId kNoTrack = 0;

// The `tick`th piece of work on a stream.
struct Moment {
  TrackId track = kNoTrack;
  std::uint64_t tick = 0;

  bool operator==(const Moment&) const = default;
};

using Clock = std::vector<Moment>;  // A vector clock, with at most one moment for each track.

inline const PerThread<std::shared_ptr<char>> life_of_thread;

// A stream, as far as its order goes.
struct Track {
  Moment now;
  Queue queue;
  Clock behind;                       // The work on other tracks that its next work follows.
  std::optional<bool> joins_default;  // See `Order::learn_kind`.
  bool unfenced = false;              // It has had work since the latest round began.
  int calls_under_way = 0;            // Their work has its moment, and may not be queued yet.
  std::weak_ptr<char> thread;         // Of a per-thread stream. It expires when the thread ends.

  // Kept by `Progress`.
  std::uint32_t last_mark = 0;
  std::deque<std::uint32_t> calls_ahead;  // A mark for each. The first may have been reached.
  bool ends_in_mark = false;
  bool is_foreign = false;  // It is of another context than the checker's kernel and memory.

  // Another thread cannot name a per-thread stream.
  [[nodiscard]] bool can_be_named() const { return queue.stream != kPerThreadStream; }
};

// What must have happened before what, by the program's events and waits alone. Timing has no part
// in it, so a race is found on every run.
class Order {
 public:
  Track& track(Queue queue) {
    const auto [entry, added] = ids_.try_emplace(key_of(queue), last_id_ + 1);
    Track& track = tracks_[entry->second];
    if (!added) return track;
    track = {.now = {++last_id_}, .queue = queue};
    if (!track.can_be_named()) {
      if (*life_of_thread == nullptr) *life_of_thread = std::make_shared<char>();
      track.thread = *life_of_thread;
      has_new_thread_ = true;
    }
    if (const auto awaited = awaited_by_all_.find(queue.device); awaited != awaited_by_all_.end())
      track.behind = awaited->second;
    return track;
  }

  Track* find(TrackId id) {
    const auto found = tracks_.find(id);
    return found == tracks_.end() ? nullptr : &found->second;
  }

  Track* find(Queue queue) {
    const auto found = ids_.find(key_of(queue));
    return found == ids_.end() ? nullptr : find(found->second);
  }

  [[nodiscard]] std::map<TrackId, Track>& tracks() { return tracks_; }

  // Asks at the stream's first block or work, because the driver cannot be asked during a capture.
  static void learn_kind(Track& track) {
    if (!track.joins_default) track.joins_default = joins_default_stream(track.queue);
  }

  Moment advance(Track& track) {
    learn_kind(track);
    join_implicitly(track);
    ++track.now.tick;
    return track.now;
  }

  // CUDA's default stream and those that are not "non-blocking" wait for each other unasked.
  void join_implicitly(Track& track) {
    const auto is_default = [](const Track& each) { return each.queue.stream <= kLegacyStream; };
    if (!is_default(track) && !track.joins_default.value_or(false)) return;
    for (const auto& [id, other] : tracks_) {
      const bool joins =
          other.joins_default.value_or(false) && is_default(other) != is_default(track);
      if (joins && other.queue.device == track.queue.device) merge(track.behind, other);
    }
  }

  [[nodiscard]] bool has_blocking_followers(const Track& track) const {
    return track.queue.stream <= kLegacyStream && std::ranges::any_of(tracks_, [](auto& each) {
             const Track& other = each.second;
             return other.queue.stream > kLegacyStream && other.joins_default.value_or(false);
           });
  }

  void record(Address event, Queue queue) {
    Clock& clock = events_[event];
    clock.clear();
    if (queue.stream != kEveryStream) {
      Track& recording = track(queue);
      advance(recording);
      return merge(clock, recording);
    }
    // A destroyed stream's device is unknown, so all count. That may hide races but invents none.
    for (const auto& [id, each] : tracks_) {
      if (each.queue.device == queue.device) merge(clock, each);
    }
    for (const Moment moment : of_destroyed_) merge(clock, moment);
  }

  void wait(Address event, Queue queue) {
    const auto found = events_.find(event);
    if (found == events_.end()) return;
    const auto follow = [&](Track& waiting) {
      for (const Moment moment : found->second) merge(waiting.behind, moment);
      ++waiting.now.tick;  // Whatever follows this track from here on then follows the event too.
      waiting.ends_in_mark = false;
    };
    if (queue.stream != kEveryStream) return follow(track(queue));
    for (auto& [id, each] : tracks_) {
      if (each.queue.device == queue.device) follow(each);
    }
    for (const Moment moment : found->second) merge(awaited_by_all_[queue.device], moment);
  }

  void forget_event(Address event) { events_.erase(event); }

  void saw_done(Address event) {
    const auto found = events_.find(event);
    if (found == events_.end()) return;
    done_.resize(last_id_ + 1);
    for (const auto [track, tick] : found->second) done_[track] = std::max(done_[track], tick);
    events_.erase(found);
  }

  // The track's work so far, and all that it follows.
  [[nodiscard]] Clock clock_of(const Track& track) const {
    Clock clock;
    merge(clock, track);
    return clock;
  }

  void merge(Clock& into, Moment moment) const {
    if (known_done(moment)) return;
    const auto found = std::ranges::find(into, moment.track, &Moment::track);
    if (found != into.end()) {
      found->tick = std::max(found->tick, moment.tick);
      return;
    }
    std::erase_if(into, [&](Moment each) { return known_done(each); });
    into.push_back(moment);
  }

  // Whether `earlier` is sure to be done before the next work on `later` begins.
  [[nodiscard]] bool precedes(Moment earlier, const Track& later) const {
    if (earlier.track == later.now.track || known_done(earlier)) return true;
    const auto found = std::ranges::find(later.behind, earlier.track, &Moment::track);
    return found != later.behind.end() && found->tick >= earlier.tick;
  }

  [[nodiscard]] bool follows_all_work(const Track& later) const {
    const auto is_earlier = [&](Moment moment) { return precedes(moment, later); };
    return std::ranges::all_of(of_destroyed_, is_earlier) &&
           std::ranges::all_of(tracks_, [&](auto& each) { return is_earlier(each.second.now); });
  }

  [[nodiscard]] std::uint64_t last_known_done(TrackId track) const {
    return track < done_.size() ? done_[track] : 0;
  }
  [[nodiscard]] bool known_done(Moment moment) const {
    return moment.tick <= last_known_done(moment.track);
  }

  void forget(const Track& track) {
    if (track.joins_default.value_or(false)) {
      merge(this->track({track.queue.device, kDefaultStream}).behind, track);
    }
    merge(of_destroyed_, track);
    // The key of a per-thread stream depends on the thread that asks.
    std::erase_if(ids_, [&](const auto& each) { return each.second == track.now.track; });
    tracks_.erase(TrackId{track.now.track});
  }

  // No call destroys a per-thread stream, so each new one prompts a search for those whose thread
  // has ended. One whose work nobody has waited for stays, since later work may race with it.
  std::vector<TrackId> find_abandoned() {
    std::vector<TrackId> abandoned;
    if (!std::exchange(has_new_thread_, false)) return abandoned;
    for (const auto& [id, each] : tracks_) {
      if (!each.can_be_named() && each.thread.expired() && known_done(each.now)) {
        abandoned.push_back(id);
      }
    }
    return abandoned;
  }

  [[nodiscard]] const Clock& of_destroyed() const { return of_destroyed_; }

  // For when calls have gone unwatched, so that the order is not known.
  void forget_all() {
    const TrackId last_id = last_id_;
    *this = {};
    last_id_ = last_id;
  }

 private:
  using Key = std::tuple<const Driver*, StreamHandle, std::uint64_t>;

  // A real handle is unique among all devices, and a call may name it while any device is current.
  static Key key_of(Queue queue) {
    if (queue.stream > kPerThreadStream) return {nullptr, queue.stream, 0};
    if (queue.stream == kPerThreadStream)
      return {queue.device, queue.stream, this_threads_number()};
    return {queue.device, kDefaultStream, 0};
  }

  void merge(Clock& into, const Track& track) const {
    merge(into, track.now);
    for (const Moment moment : track.behind) merge(into, moment);
  }

  std::map<TrackId, Track> tracks_;
  std::map<Key, TrackId> ids_;
  std::unordered_map<Address, Clock> events_;
  std::map<const Driver*, Clock> awaited_by_all_;  // Also by streams that have had no work yet.
  Clock of_destroyed_;
  std::vector<std::uint64_t> done_;  // By track, the last tick that the host saw done.
  TrackId last_id_ = kNoTrack;
  bool has_new_thread_ = false;
};

}  // namespace gpuheap::check
