#include "heap/timeline.hpp"

#include "base/calling_thread.hpp"
#include "base/error.hpp"
#include "driver/fence_recorder.hpp"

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

Timeline::Target Timeline::look_up(const StreamRef& stream, Library owner) {
  Driver& driver = stream.driver_or(driver_);
  if (stream.kind == StreamKind::Device) {
    if (!HostFunction::running())
      driver.streams().current_context();  // The driver notes a separate one.
    return {&device_lane_of(driver), nullptr};
  }
  if (stream.handle <= kLegacyStream) {
    if (!has_one_default_stream(driver, owner)) {
      return {&borrowed(driver, stream.handle, driver.streams().stream_id(stream.handle), owner),
              nullptr};
    }
    if (&driver == &driver_) return {&default_lane(owner), nullptr};
  }
  Lane* graph = capturing_graph(driver, stream.handle);
  if (is_lane_of(last_borrowed_, driver, stream, owner) && stream.kind == StreamKind::Borrowed &&
      graph == nullptr) {
    const StreamId id = driver.streams().stream_id(stream.handle);
    if (id == last_borrowed_id_) return {last_borrowed_, nullptr};
  }
  return {&search(driver, stream, owner, graph != nullptr), graph};
}

Lane& Timeline::search(Driver& driver, const StreamRef& stream, Library owner, bool capturing) {
  if (const auto found = lasting_.find({&driver, stream.handle, owner}); found != lasting_.end()) {
    if (stream.handle > kLegacyStream) last_lasting_ = found->second;
    return *found->second;
  }
  // Another thread cannot name this thread's stream, and a stream that is first seen under another
  // context may end with that context, whatever the caller promises.
  const bool in_primary_context = driver.streams().current_context() == Context::Primary;
  const bool is_ours = stream.driver != nullptr && owner == Library::Buffers;
  if (stream.kind == StreamKind::Lasting && stream.handle != kPerThreadStream &&
      (in_primary_context || is_ours)) {
    return add_lasting(driver, stream.handle, owner);
  }
  // A capturing stream cannot be asked which one it is, so it counts as any.
  if (capturing) return device_lane_of(driver);
  return borrowed(driver, stream.handle, driver.streams().stream_id(stream.handle), owner);
}

Lane& Timeline::default_lane(Library owner) {
  Lane*& lane = defaults_.at(static_cast<std::size_t>(owner));
  if (lane == nullptr) {
    lane = &add(driver_, StreamKind::Lasting, 0, kDefaultStream, owner);
    has_library_defaults_ = true;
  }
  return *lane;
}

Lane& Timeline::add_lasting(Driver& driver, StreamHandle stream, Library owner) {
  Lane& lane = add(driver, StreamKind::Lasting, ++lasting_lanes_made_, stream, owner);
  lasting_[{&driver, stream, owner}] = &lane;
  last_borrowed_ = nullptr;
  driver.captures().add_stream(stream);
  return lane;
}

// The handle may have named another stream before, so the lane goes by the id.
Lane& Timeline::borrowed(Driver& driver, StreamHandle stream, StreamId id, Library owner) {
  last_borrowed_ = &add(driver, StreamKind::Borrowed, id, stream, owner);
  last_borrowed_id_ = id;
  return *last_borrowed_;
}

Lane& Timeline::add(Driver& driver, StreamKind kind, std::uint64_t id, StreamHandle stream,
                    Library owner) {
  const auto [entry, added] = others_.try_emplace({&driver, kind, id, owner});
  Lane& lane = entry->second;
  if (added) {
    lane.kind = kind;
    lane.owner = owner;
    lane.stream = stream;
    lane.driver = &driver;
    lanes_.push_back(&lane);
    lane.device = kind == StreamKind::Device ? &lane : &device_lane_of(driver);
  }
  return lane;
}

Lane& Timeline::device_lane_of(Driver& driver) {
  return &driver == &driver_ ? device_ : add(driver, StreamKind::Device, 0);
}

Lane& Timeline::add_separate_work(std::unique_ptr<Fence> fence) {
  Lane& lane = add(driver_, StreamKind::Contexts, 0);
  ++now_;
  if (fence != nullptr) lane.fences.push_back({now_, std::move(fence)});
  return lane;
}

Lane& Timeline::graph_lane(Driver& driver, const KnownCaptures::Capture& capture) {
  Lane& lane = add(driver, StreamKind::Graph, capture.id);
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

void Timeline::poll(const Lane* taker, Reach reach) {
  for (Lane* lane : lanes_) collect_fences(*lane);
  const auto fence_device = [&](Lane& device, Epoch wanted) {
    if (reach != Reach::Streams && !covered(device, wanted)) fence(device);
  };
  const bool cautious = reach == Reach::InsteadOfGrowth && KnownCaptures::expects_undeclared();
  for (Lane* lane : lanes_) {
    if (lane->kind == StreamKind::Graph || lane->kind == StreamKind::Contexts) continue;
    Epoch wanted = lane == taker ? kClean : lane->last_free;
    if (caches_by_stream(lane->owner)) {
      const bool may_leave = !lane->named_by_graphs && (!cautious || !lane->lasts());
      if (may_leave) fence_device(*lane->device, wanted);
      wanted = kClean;
    }
    if (!lane->parked.empty()) wanted = std::max(wanted, lane->parked.back().epoch);
    if (covered(*lane, wanted)) continue;
    lane->lasts() ? fence(*lane) : fence_device(*lane->device, wanted);
  }
}

void Timeline::fence(Lane& lane) {
  Driver& driver = *lane.driver;
  if (can_name(lane) && driver.captures().surely_idle(lane.stream)) {
    lane.fences.clear();
    lane.passed = now_++;
    return;
  }
  FenceRecorder& recorder = driver.recorder();
  std::unique_ptr<Fence> fence =
      lane.lasts() ? recorder.fence(lane.stream) : recorder.fence_device();
  if (fence == nullptr) return;
  add_fence(lane, now_++, std::move(fence));
  collect_fences(lane);
}

void Timeline::add_fence(Lane& lane, Epoch epoch, std::unique_ptr<Fence> fence) {
  if (covered(lane, epoch)) return;
  if (lane.fences.size() >= kMostPendingFences) lane.fences.pop_back();
  lane.fences.push_back({epoch, std::move(fence)});
}

void Timeline::collect_fences(Lane& lane) {
  if (lane.graph != nullptr && !lane.graph->graph_alive()) lane.passed = kForever;
  std::erase_if(lane.fences, [](const auto& pending) { return pending.fence->lost(); });
  while (!lane.fences.empty() && lane.fences.front().fence->passed()) {
    lane.passed = std::max(lane.passed, lane.fences.front().epoch);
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

void Timeline::forget(const Driver& driver, StreamHandle stream) {
  std::vector<Lane*> forgotten;
  std::erase_if(lasting_, [&](const auto& entry) {
    Lane& lane = *entry.second;
    if (lane.driver != &driver || lane.stream != stream) return false;
    lane.kind = StreamKind::Borrowed;
    lane.driver->captures().remove_stream(stream);
    forgotten.push_back(&lane);
    return true;
  });
  last_lasting_ = nullptr;
  // No work can follow this fence, so it covers the frees still to come as well. Without it,
  // fences over the device take over.
  for (Lane* lane : forgotten) {
    if (std::unique_ptr<Fence> last = lane->driver->recorder().fence(stream)) {
      lane->fences.push_back({kForever, std::move(last)});
    }
  }
}

void Timeline::retire_lanes(const std::function<void(Lane&)>& hand_over) {
  for (auto next = others_.begin(); next != others_.end();) {
    const auto entry = next++;
    Lane& lane = entry->second;
    const bool finished = lane.kind == StreamKind::Graph ? lane.passed == kForever
                                                         : lane.kind == StreamKind::Borrowed &&
                                                               horizon(lane) >= lane.last_free;
    if (!finished || lane.references > 0) continue;
    hand_over(lane);
    std::erase(lanes_, &lane);
    if (last_borrowed_ == &lane) last_borrowed_ = nullptr;
    others_.erase(entry);
  }
}

}  // namespace gpuheap
