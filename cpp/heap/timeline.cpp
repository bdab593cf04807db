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

Lane& Timeline::look_up(const StreamRef& stream) {
  Driver& driver = stream.driver != nullptr ? *stream.driver : driver_;
  if (stream.kind == StreamKind::Device) return device_lane_of(driver);
  if (stream.kind == StreamKind::Pooled) default_.kind = StreamKind::Pooled;
  if (stream.handle <= kLegacyStream && &driver == &driver_) return default_;

  const StreamId id = driver.stream_id(stream.handle);
  if (last_found_ == nullptr || id != last_id_ || last_found_->driver != &driver) {
    last_found_ = &add({&driver, StreamKind::Borrowed, id}, driver, StreamKind::Borrowed,
                       stream.handle);
    last_id_ = id;
  }
  // Another thread cannot name this thread's stream, whatever the caller promises.
  if (stream.handle != kPerThreadStream) last_found_->kind = std::max(last_found_->kind, stream.kind);
  return *last_found_;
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

Lane* Timeline::find_capturing_graph(Lane& lane, bool exists) {
  if (lane.kind >= StreamKind::Device) return nullptr;
  const bool can_ask = exists || lane.lasts();
  if (can_ask) lane.capture = lane.driver->capture_id(lane.stream);
  if (!lane.capture) [[likely]] {
    return nullptr;
  }
  const Key key{lane.driver, StreamKind::Graph, *lane.capture};
  if (const auto known = others_.find(key); known != others_.end()) {
    return can_ask || known->second.graph->capturing() ? &known->second : nullptr;
  }
  if (!can_ask) return nullptr;
  std::unique_ptr<CaptureWatch> watch = lane.driver->watch_capture(lane.stream);
  Lane& graph = add(key, *lane.driver, StreamKind::Graph, kDefaultStream);
  graph.graph = std::move(watch);
  return &graph;
}

// PyTorch never moves memory between streams, and programs lean on that: they use a tensor on a
// second stream with no `record_stream`, and only make the first stream wait before it allocates
// again. So memory leaves one of its streams only when all of them, the taker aside, have passed
// the free. A capturing stream runs nothing new, so its last fence is all there is to wait for.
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
    } else if (reach == Reach::Device && !covered(*lane->device, wanted) && !capture_open()) {
      fence(*lane->device);
    }
  }
}

void Timeline::fence(Lane& lane) {
  if (lane.lasts() && lane.driver->idle(lane.stream)) {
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
  return std::ranges::any_of(
      lanes_, [&](const Lane* lane) { return !lane->fences.empty() && done(*lane) < goal; });
}

void Timeline::announce_captures(bool open) {
  // Once a stream captures it cannot be fenced, and the memory behind it would be out of reach.
  if (open) {
    for (Lane* lane : lanes_) {
      if (lane->kind == StreamKind::Pooled) ignoring_errors([&] { fence(*lane); });
    }
  }
  announced_captures_ += open ? 1 : -1;
}

bool Timeline::capture_open() {
  return captures_announced() || std::ranges::any_of(lanes_, [](const Lane* lane) {
           if (lane->graph != nullptr) return lane->graph->capturing();
           return lane->lasts() && lane->driver->capture_id(lane->stream).has_value();
         });
}

void Timeline::forget(const Driver& driver, StreamHandle stream) {
  const auto found = std::ranges::find_if(lanes_, [&](const Lane* lane) {
    return lane->lasts() && lane->driver == &driver && lane->stream == stream;
  });
  if (found == lanes_.end()) return;
  Lane& lane = **found;
  lane.kind = StreamKind::Borrowed;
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
    if (last_found_ == &lane) last_found_ = nullptr;
    others_.erase(entry);
  }
}

}  // namespace gpuheap
