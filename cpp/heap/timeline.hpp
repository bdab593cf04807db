#pragma once

#include <tuple>

#include "heap/request.hpp"

namespace gpuheap {

// Stream order: which lanes exist, and how far the work of each has come.
//
// A free records nothing. Fences are recorded when someone asks how far a lane is, so a program
// with one stream never pays for one.
class Timeline {
 public:
  // A fence over the device costs more than one on a stream, and would invalidate a capture that
  // nobody has declared. So it is recorded only for memory that is needed now.
  enum class Reach : std::uint8_t {
    Streams,
    InsteadOfGrowth,  // The device, if no such capture is likely or the memory has no other way
                      // back.
    Device,
  };

  explicit Timeline(Driver& driver);

  // The lanes that work on a stream goes to: its own and, during a capture, the graph's.
  struct Target {
    Lane* lane;
    Lane* graph;
  };

  Target target(const StreamRef& stream, Library library = Library::Buffers) {
    const Library owner = caches_by_stream(library) ? library : Library::Buffers;
    if (stream.kind == StreamKind::Device) return look_up(stream, owner);
    if (stream.handle <= kLegacyStream && stream.driver == nullptr) [[likely]] {
      Lane* lane = defaults_[static_cast<std::size_t>(owner)];
      if (lane != nullptr && has_one_default_stream(driver_, owner)) return {lane, nullptr};
    } else if (Driver& driver = stream.driver_or(driver_);
               is_lane_of(last_lasting_, driver, stream, owner)) {
      return {last_lasting_, capturing_graph(driver, stream.handle)};
    }
    return look_up(stream, owner);
  }

  // Owns the memory that no work can touch, and the blocks that are safe on any stream.
  Lane& device_lane() { return device_; }
  // Returns the lane that has passed a free made now once that work is done.
  // With no fence, the next one stands in for it.
  Lane& add_separate_work(std::unique_ptr<Fence> fence);
  [[nodiscard]] const std::vector<Lane*>& lanes() const { return lanes_; }
  [[nodiscard]] bool several_streams() const {
    return lanes_.size() > (has_library_defaults_ ? 3 : 2);
  }

  // The graph that is being captured from `lane`, or null. A borrowed stream is asked only if the
  // caller vouches that it still exists.
  Lane* capturing_graph(Lane& lane, bool exists) {
    if (!may_be_captured(lane, exists)) return nullptr;
    if (is_asked(lane, exists)) return capturing_graph(*lane.driver, lane.stream);
    return followed_graph(lane);
  }

  static bool may_be_captured(const Lane& lane, bool exists) {
    return lane.stream > kLegacyStream &&
           (is_asked(lane, exists) || lane.driver->captures().following());
  }

  [[nodiscard]] Epoch now() const { return now_; }
  [[nodiscard]] static Epoch done(const Lane& lane) {
    const bool on_device = lane.kind != StreamKind::Graph && lane.kind != StreamKind::Contexts;
    return std::max(lane.passed, on_device ? lane.device->passed : kClean);
  }
  // What `lane` freed up to this epoch may go to another lane, or be unmapped.
  [[nodiscard]] static Epoch horizon(const Lane& lane) {
    if (!caches_by_stream(lane.owner)) return done(lane);
    return lane.device->passed >= lane.closed_until ? lane.device->passed : kClean;
  }

  // Learns how far the lanes are, and fences those that memory waits for. It never waits itself.
  // `taker` needs no fence to reuse its own memory.
  void poll(const Lane* taker, Reach reach);
  void fence(Lane& lane);
  // For a fence that the caller records itself, after it has ended the epoch.
  Epoch end_epoch() { return now_++; }
  static void add_fence(Lane& lane, Epoch epoch, std::unique_ptr<Fence> fence);
  // Whether this thread means the same stream by the lane's handle as the lane does.
  static bool can_name(const Lane& lane) {
    return lane.lasts() && (lane.stream > kLegacyStream ||
                            lane.driver->streams().current_context() == Context::Primary);
  }
  // Whether waiting would bring some lane closer to `goal`.
  [[nodiscard]] bool in_flight(Epoch goal) const;

  // The last call that may name a lasting stream.
  void forget(const Driver& driver, StreamHandle stream);

  // Drops the lanes of finished graphs and of streams that may be gone, after `hand_over` has
  // taken their free memory. Nothing is lost if such a stream comes back: it gets a new lane.
  void retire_lanes(const std::function<void(Lane&)>& hand_over);

 private:
  using Key = std::tuple<const Driver*, StreamKind, std::uint64_t, Library>;

  static bool is_lane_of(const Lane* lane, const Driver& driver, const StreamRef& stream,
                         Library owner) {
    return lane != nullptr && lane->stream == stream.handle && lane->driver == &driver &&
           lane->owner == owner;
  }
  // Each context has a default stream of its own, but PyTorch and CuPy keep one cache for them all.
  static bool has_one_default_stream(Driver& driver, Library owner) {
    return owner == Library::PyTorch || owner == Library::CuPy ||
           driver.streams().current_context() == Context::Primary;
  }
  [[gnu::noinline]] Target look_up(const StreamRef& stream, Library owner);
  [[gnu::noinline]] Lane& search(Driver& driver, const StreamRef& stream, Library owner,
                                 bool capturing);
  Lane& default_lane(Library owner);
  Lane& add_lasting(Driver& driver, StreamHandle stream, Library owner);
  [[gnu::noinline]] Lane& borrowed(Driver& driver, StreamHandle stream, StreamId id, Library owner);
  Lane& add(Driver& driver, StreamKind kind, std::uint64_t id, StreamHandle stream = kDefaultStream,
            Library owner = Library::Buffers);
  Lane& device_lane_of(Driver& driver);
  Lane& graph_lane(Driver& driver, const KnownCaptures::Capture& capture);
  Lane* capturing_graph(Driver& driver, StreamHandle stream) {
    const CaptureId id = driver.streams().capture_id(stream);
    return id == kNoCapture ? nullptr : &follow(driver, stream, id);
  }
  // Out of line, or every call on a stream would pay for their stack frames.
  [[gnu::noinline]] Lane& follow(Driver& driver, StreamHandle stream, CaptureId id);
  [[gnu::noinline]] Lane* followed_graph(const Lane& lane);
  static bool is_asked(const Lane& lane, bool exists) { return exists || lane.lasts(); }
  static void collect_fences(Lane& lane);
  static bool covered(const Lane& lane, Epoch epoch);

  Driver& driver_;
  Lane default_;
  Lane device_;
  std::map<Key, Lane> others_;
  std::vector<Lane*> lanes_{&default_, &device_};
  std::array<Lane*, kLibraryNames.size()> defaults_{&default_};  // By owner.
  bool has_library_defaults_ = false;
  std::map<std::tuple<const Driver*, StreamHandle, Library>, Lane*> lasting_;
  Lane* last_lasting_ = nullptr;
  Lane* last_borrowed_ = nullptr;
  StreamId last_borrowed_id_ = 0;
  std::uint64_t lasting_lanes_made_ = 0;
  Epoch now_ = kClean + 1;
};

}  // namespace gpuheap
