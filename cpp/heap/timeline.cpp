#include "heap/timeline.hpp"

#include "base/error.hpp"

namespace gpuheap {
namespace {

// A stalled stream would otherwise collect an event for every poll.
constexpr std::size_t kMostPendingFences = 8;

}  // namespace

Timeline::Timeline(Driver& driver) : driver_(driver) {
  default_.kind = StreamKind::Lasting;
  device_.kind = StreamKind::Device;
  default_.driver = device_.driver = &driver;
  default_.device = device_.device = &device_;
}

Timeline::Target Timeline::look_up(const StreamRef& stream) {
  Driver& driver = stream.driver_or(driver_);
  if (stream.kind == StreamKind::Device) return {&device_lane_of(driver), nullptr};
  if (stream.kind == StreamKind::Pooled) default_.kind = StreamKind::Pooled;
  if (stream.handle <= kLegacyStream && &driver == &driver_) return {&default_, nullptr};

  Lane* graph = capturing_graph(driver, stream.handle);
  if (last_borrowed_ != nullptr && is_lane_of(last_borrowed_, driver, stream) &&
      stream.kind == StreamKind::Borrowed && graph == nullptr) {
    const StreamId id = driver.stream_id(stream.handle);
    return {id == last_borrowed_id_ ? last_borrowed_ : &borrowed(driver, stream.handle, id), graph};
  }
  return {&search(driver, stream, graph != nullptr), graph};
}

Lane& Timeline::search(Driver& driver, const StreamRef& stream, bool capturing) {
  if (const auto found = lasting_.find({&driver, stream.handle}); found != lasting_.end()) {
    return *(last_lasting_ = found->second);
  }
  // Another thread cannot name this thread's stream, whatever the caller promises.
  if (stream.kind != StreamKind::Borrowed && stream.handle != kPerThreadStream) {
    return add_lasting(driver, stream);
  }
  // A capturing stream cannot be asked which one it is, so it counts as any.
  if (capturing) return device_lane_of(driver);
  return borrowed(driver, stream.handle, driver.stream_id(stream.handle));
}

Lane& Timeline::add_lasting(Driver& driver, const StreamRef& stream) {
  const Key key{&driver, StreamKind::Lasting, ++lasting_lanes_made_};
  Lane& lane = add(key, driver, stream.kind, stream.handle);
  lasting_[{&driver, stream.handle}] = &lane;
  last_borrowed_ = nullptr;
  driver.captures().add_stream(stream.handle);
  return lane;
}

// The handle may have named another stream before, so the lane goes by the id.
Lane& Timeline::borrowed(Driver& driver, StreamHandle stream, StreamId id) {
  last_borrowed_ = &add({&driver, StreamKind::Borrowed, id}, driver, StreamKind::Borrowed, stream);
  last_borrowed_id_ = id;
  return *last_borrowed_;
}

Lane& Timeline::add(Key key, Driver& driver, StreamKind kind, StreamHandle stream) {
  const auto [entry, added] = others_.try_emplace(key);
  Lane& lane = entry->second;
  if (added) {
    lane.kind = kind;
    lane.stream = stream;
    lane.driver = &driver;
    lanes_.push_back(&lane);
    lane.device = kind == StreamKind::Device ? &lane : &device_lane_of(driver);
  }
  return lane;
}

Lane& Timeline::device_lane_of(Driver& driver) {
  if (&driver == &driver_) return device_;
  return add({&driver, StreamKind::Device, 0}, driver, StreamKind::Device, kDefaultStream);
}

Lane& Timeline::graph_lane(Driver& driver, const KnownCaptures::Capture& capture) {
  Lane& lane =
      add({&driver, StreamKind::Graph, capture.id}, driver, StreamKind::Graph, kDefaultStream);
  lane.graph = capture.watch;
  return lane;
}

Lane& Timeline::follow(Driver& driver, StreamHandle stream, CaptureId id) {
  return graph_lane(driver, driver.captures().follow(stream, id));
}

Lane* Timeline::followed_graph(const Lane& lane) {
  const auto open = lane.driver->captures().open_on(lane.stream);
  return open ? &graph_lane(*lane.driver, *open) : nullptr;
}

// PyTorch never moves memory between streams, and programs lean on that: they use a tensor on a
// second stream with no `record_stream`, and only make the first stream wait before it allocates
// again. So memory leaves one of its streams only when all that the heap knows, the taker
// aside, have passed the free. A capturing stream runs nothing new, so its last fence is all there
// is to wait for.
Epoch Timeline::horizon(const Lane& owner, const Lane* taker) const {
  if (&owner == taker) return kForever;
  Epoch horizon = done(owner);
  if (owner.kind != StreamKind::Pooled) return horizon;
  for (const Lane* sibling : lanes_) {
    if (sibling->kind != StreamKind::Pooled || sibling == taker) continue;
    if (sibling->was_capturing && sibling->fences.empty()) continue;
    horizon = std::min(horizon, done(*sibling));
  }
  return horizon;
}

void Timeline::poll(const Lane* taker, Reach reach) {
  Epoch pooled_free = kClean;
  for (Lane* lane : lanes_) {
    collect_fences(*lane);
    if (lane == taker) lane->was_capturing = false;
    if (lane->kind == StreamKind::Pooled && lane != taker) {
      pooled_free = std::max(pooled_free, lane->last_free);
    }
  }
  for (Lane* lane : lanes_) {
    if (lane->kind == StreamKind::Graph) continue;
    Epoch wanted = lane->kind == StreamKind::Pooled ? pooled_free : lane->last_free;
    if (lane == taker) wanted = kClean;
    if (!lane->parked.empty()) wanted = std::max(wanted, lane->parked.back().epoch);
    if (covered(*lane, wanted)) continue;
    if (lane->lasts()) {
      fence(*lane);
    } else if (reach == Reach::Device && !covered(*lane->device, wanted) &&
               !lane->driver->captures().any_open()) {
      fence(*lane->device);
    }
  }
}

void Timeline::fence(Lane& lane) {
  // Asking is quicker than a fence, but invalidates a capture that begins at that moment.
  if (lane.lasts() && !lane.driver->captures().announced() && lane.driver->idle(lane.stream)) {
    lane.fences.clear();
    lane.passed = now_++;
    lane.was_capturing = false;
    return;
  }
  std::unique_ptr<Fence> fence =
      lane.lasts() ? lane.driver->fence(lane.stream) : lane.driver->fence_device();
  lane.was_capturing = fence == nullptr;
  if (fence == nullptr) return;
  if (lane.fences.size() == kMostPendingFences) lane.fences.pop_back();
  lane.fences.push_back({now_++, std::move(fence)});
  collect_fences(lane);
}

void Timeline::collect_fences(Lane& lane) {
  if (lane.graph != nullptr && !lane.graph->graph_alive()) lane.passed = kForever;
  while (!lane.fences.empty() && lane.fences.front().fence->passed()) {
    lane.passed = lane.fences.front().epoch;
    lane.fences.pop_front();
  }
}

bool Timeline::covered(const Lane& lane, Epoch epoch) {
  return done(lane) >= epoch || (!lane.fences.empty() && lane.fences.back().epoch >= epoch);
}

bool Timeline::in_flight(Epoch goal) const {
  return std::ranges::any_of(lanes_, [&](const Lane* lane) {
    // A destroyed stream has a last fence whether or not any memory waits for it.
    const bool awaited = lane->kind != StreamKind::Borrowed || !lane->parked.empty() ||
                         done(*lane) < lane->last_free;
    return awaited && !lane->fences.empty() && done(*lane) < goal;
  });
}

void Timeline::announce_captures(bool open) {
  // Once a stream captures it cannot be fenced, and the memory behind it would be out of reach.
  if (open) {
    for (Lane* lane : lanes_) {
      if (lane->kind == StreamKind::Pooled) ignoring_errors([&] { fence(*lane); });
    }
  }
  driver_.captures().announce(open);
}

void Timeline::forget(const Driver& driver, StreamHandle stream) {
  const auto entry = lasting_.extract({&driver, stream});
  if (entry.empty()) return;
  Lane& lane = *entry.mapped();
  lane.kind = StreamKind::Borrowed;
  lane.driver->captures().remove_stream(stream);
  last_lasting_ = &default_;
  // No work can follow this fence, so it covers the frees still to come as well. Without it,
  // fences over the device take over.
  if (std::unique_ptr<Fence> last = lane.driver->fence(stream)) {
    lane.fences.push_back({kForever, std::move(last)});
  }
}

void Timeline::retire_lanes(const std::function<void(Lane&)>& hand_over) {
  for (auto next = others_.begin(); next != others_.end();) {
    const auto entry = next++;
    Lane& lane = entry->second;
    const bool finished = lane.kind == StreamKind::Graph
                              ? lane.passed == kForever
                              : lane.kind == StreamKind::Borrowed && done(lane) >= lane.last_free;
    if (!finished || lane.references > 0) continue;
    hand_over(lane);
    std::erase(lanes_, &lane);
    if (last_borrowed_ == &lane) last_borrowed_ = nullptr;
    others_.erase(entry);
  }
}

}  // namespace gpuheap
