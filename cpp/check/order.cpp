#include "check/order.hpp"

#include <algorithm>

#include "base/calling_thread.hpp"
#include "check/cuda/call.hpp"

namespace gpuheap::check {

// A real handle is unique among all devices, and a call may name it while any device is current.
Order::Key Order::key_of(Queue queue) {
  if (queue.stream > kPerThreadStream) return {nullptr, queue.stream, 0};
  if (queue.stream == kPerThreadStream) return {queue.device, queue.stream, this_threads_number()};
  return {queue.device, kDefaultStream, 0};
}

Track& Order::track(Queue queue) {
  const auto [entry, added] = ids_.try_emplace(key_of(queue), last_id_ + 1);
  Track& track = tracks_[entry->second];
  if (added) track = {.now = {++last_id_}, .queue = queue};
  return track;
}

Track* Order::find(TrackId id) {
  const auto found = tracks_.find(id);
  return found == tracks_.end() ? nullptr : &found->second;
}

Track* Order::find(Queue queue) {
  const auto found = ids_.find(key_of(queue));
  return found == ids_.end() ? nullptr : find(found->second);
}

void Order::learn_kind(Track& track) {
  if (!track.joins_default) track.joins_default = joins_default_stream(track.queue);
}

Moment Order::advance(Track& track) {
  learn_kind(track);
  join_implicitly(track);
  ++track.now.tick;
  return track.now;
}

void Order::join_implicitly(Track& track) {
  const auto is_default = [](const Track& each) { return each.queue.stream <= kLegacyStream; };
  if (!is_default(track) && !track.joins_default.value_or(false)) return;
  for (const auto& [id, other] : tracks_) {
    const bool joins =
        other.joins_default.value_or(false) && is_default(other) != is_default(track);
    if (joins && other.queue.device == track.queue.device) merge(track.behind, other);
  }
}

void Order::record(Address event, Queue queue) {
  Clock& clock = events_[event];
  clock.clear();
  if (queue.stream != kEveryStream) {
    Track& recording = track(queue);
    advance(recording);
    return merge(clock, recording);
  }
  // A destroyed stream's device is unknown, so all count. That can hide a race but not invent one.
  for (const auto& [id, each] : tracks_) {
    if (each.queue.device == queue.device) merge(clock, each);
  }
  for (const Moment moment : of_destroyed_) merge(clock, moment);
}

void Order::wait(Address event, Queue queue) {
  const auto found = events_.find(event);
  if (found == events_.end()) return;
  const auto follow = [&](Track& waiting) {
    for (const Moment moment : found->second) merge(waiting.behind, moment);
    ++waiting.now.tick;  // Whatever follows this track from here on then follows the event too.
  };
  if (queue.stream != kEveryStream) return follow(track(queue));
  for (auto& [id, each] : tracks_) {
    if (each.queue.device == queue.device) follow(each);
  }
}

void Order::saw_done(Address event) {
  const auto found = events_.find(event);
  if (found == events_.end()) return;
  for (const auto [track, tick] : found->second) done_[track] = std::max(done_[track], tick);
  events_.erase(found);
}

bool Order::known_done(Moment moment) const {
  const auto found = done_.find(moment.track);
  return moment.tick <= (found == done_.end() ? 0 : found->second);
}

bool Order::precedes(Moment earlier, const Track& later) const {
  if (earlier.track == later.now.track || known_done(earlier)) return true;
  const auto found = std::ranges::find(later.behind, earlier.track, &Moment::track);
  return found != later.behind.end() && found->tick >= earlier.tick;
}

bool Order::follows_all_work(const Track& later) const {
  const auto is_earlier = [&](Moment moment) { return precedes(moment, later); };
  return std::ranges::all_of(of_destroyed_, is_earlier) &&
         std::ranges::all_of(tracks_, [&](auto& each) { return is_earlier(each.second.now); });
}

void Order::forget(const Track& track) {
  if (track.joins_default.value_or(false)) {
    merge(this->track({track.queue.device, kDefaultStream}).behind, track);
  }
  merge(of_destroyed_, track);
  ids_.erase(key_of(track.queue));
  tracks_.erase(TrackId{track.now.track});
}

void Order::forget_all() {
  const TrackId last_id = last_id_;
  *this = {};
  last_id_ = last_id;
}

void Order::merge(Clock& into, Moment moment) const {
  if (known_done(moment)) return;
  const auto found = std::ranges::find(into, moment.track, &Moment::track);
  if (found != into.end()) {
    found->tick = std::max(found->tick, moment.tick);
    return;
  }
  std::erase_if(into, [&](Moment each) { return known_done(each); });
  into.push_back(moment);
}

void Order::merge(Clock& into, const Track& track) const {
  merge(into, track.now);
  for (const Moment moment : track.behind) merge(into, moment);
}

}  // namespace gpuheap::check
