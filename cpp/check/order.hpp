#pragma once

#include <map>
#include <unordered_map>

#include "record/work_observer.hpp"

namespace gpuheap::check {

using TrackId = std::uint32_t;
inline constexpr TrackId kNoTrack = 0;

// The `tick`th piece of work on a stream.
struct Moment {
  TrackId track = kNoTrack;
  std::uint64_t tick = 0;
};

using Clock = std::vector<Moment>;  // A vector clock, with at most one moment for each track.

// A stream, as far as its order goes.
struct Track {
  Moment now;
  Queue queue;
  Clock behind;                       // The work on other tracks that its next work follows.
  std::optional<bool> joins_default;  // See `Order::learn_kind`.
  bool unfenced = false;              // It has had work since the latest round began.

  // Another thread cannot name a per-thread stream.
  [[nodiscard]] bool can_be_named() const { return queue.stream != kPerThreadStream; }
};

// What must have happened before what, by the program's events and waits alone. Timing has no part
// in it, so a race is found on every run.
class Order {
 public:
  Track& track(Queue queue);
  Track* find(TrackId id);
  Track* find(Queue queue);
  [[nodiscard]] std::map<TrackId, Track>& tracks() { return tracks_; }

  // Asks at the stream's first block or work, because the driver cannot be asked during a capture.
  static void learn_kind(Track& track);
  Moment advance(Track& track);
  // CUDA's default stream and those that are not "non-blocking" wait for each other unasked.
  void join_implicitly(Track& track);

  void record(Address event, Queue queue);
  void wait(Address event, Queue queue);
  void saw_done(Address event);

  // Whether `earlier` is sure to be done before the next work on `later` begins.
  [[nodiscard]] bool precedes(Moment earlier, const Track& later) const;
  [[nodiscard]] bool follows_all_work(const Track& later) const;
  [[nodiscard]] bool known_done(Moment moment) const;

  void forget(const Track& track);
  [[nodiscard]] const Clock& of_destroyed() const { return of_destroyed_; }
  void forget_all();  // For when calls have gone unwatched, so that the order is not known.

 private:
  using Key = std::tuple<const Driver*, StreamHandle, std::uint64_t>;

  static Key key_of(Queue queue);
  void merge(Clock& into, Moment moment) const;
  void merge(Clock& into, const Track& track) const;

  std::map<TrackId, Track> tracks_;
  std::map<Key, TrackId> ids_;
  std::unordered_map<Address, Clock> events_;
  Clock of_destroyed_;
  std::unordered_map<TrackId, std::uint64_t> done_;  // The last tick that the host saw done.
  TrackId last_id_ = kNoTrack;
};

}  // namespace gpuheap::check
