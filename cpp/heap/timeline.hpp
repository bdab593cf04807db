#pragma once

#include <tuple>

#include "driver/known_captures.hpp"
#include "heap/request.hpp"

namespace gpuheap {

// Stream order: which lanes exist, and how far the work of each has come.
//
// A free records nothing. Fences are recorded when someone asks how far a lane is, so a program
// with one stream never pays for one.
class Timeline {
 public:
  // A fence over the device would invalidate a capture that the heap has not seen, so it is
  // recorded only for memory that is needed now.
  enum class Reach : std::uint8_t { Streams, Device };

  explicit Timeline(Driver& driver);

  // The lanes that work on a stream goes to: its own and, during a capture, the graph's.
  struct Target {
    Lane* lane;
    Lane* graph;
  };

  Target target(const StreamRef& stream) {
    if (stream.handle <= kLegacyStream && stream.driver == nullptr && stream.kind <= default_.kind)
        [[likely]] {
      return {&default_, nullptr};
    }
    Driver& driver = stream.driver_or(driver_);
    if (is_lane_of(last_lasting_, driver, stream) && stream.kind <= default_.kind) {
      return {last_lasting_, capturing_graph(driver, stream.handle)};
    }
    return look_up(stream);
  }

  // Owns the memory that no work can touch, and the blocks that are safe on any stream.
  Lane& device_lane() { return device_; }
  [[nodiscard]] const std::vector<Lane*>& lanes() const { return lanes_; }
  [[nodiscard]] bool several_streams() const { return lanes_.size() > 2; }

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
    return std::max(lane.passed, lane.kind == StreamKind::Graph ? kClean : lane.device->passed);
  }
  // What `owner` freed up to this epoch may go to `taker` or, with no taker, be unmapped.
  [[nodiscard]] Epoch horizon(const Lane& owner, const Lane* taker) const;

  // Learns how far the lanes are, and fences those that memory waits for. It never waits itself.
  // `taker` needs no fence to reuse its own memory.
  void poll(const Lane* taker, Reach reach);
  void fence(Lane& lane);
  // Whether waiting would bring some lane closer to `goal`.
  [[nodiscard]] bool in_flight(Epoch goal) const;

  // A library announces that it may capture from here on, or no longer.
  void announce_captures(bool open);

  // The last call that may name a lasting stream.
  void forget(const Driver& driver, StreamHandle stream);

  // Drops the lanes of finished graphs and of streams that may be gone, after `hand_over` has
  // taken their free memory. Nothing is lost if such a stream comes back: it gets a new lane.
  void retire_lanes(const std::function<void(Lane&)>& hand_over);

 private:
  using Key = std::tuple<const Driver*, StreamKind, std::uint64_t>;

  static bool is_lane_of(const Lane* lane, const Driver& driver, const StreamRef& stream) {
    return lane->stream == stream.handle && lane->driver == &driver;
  }
  [[gnu::noinline]] Target look_up(const StreamRef& stream);
  [[gnu::noinline]] Lane& search(Driver& driver, const StreamRef& stream, bool capturing);
  Lane& add_lasting(Driver& driver, const StreamRef& stream);
  [[gnu::noinline]] Lane& borrowed(Driver& driver, StreamHandle stream, StreamId id);
  Lane& add(Key key, Driver& driver, StreamKind kind, StreamHandle stream);
  Lane& device_lane_of(Driver& driver);
  Lane& graph_lane(Driver& driver, const KnownCaptures::Capture& capture);
  Lane* capturing_graph(Driver& driver, StreamHandle stream) {
    const CaptureId id = driver.capture_id(stream);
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
  std::map<std::pair<const Driver*, StreamHandle>, Lane*> lasting_;
  Lane* last_lasting_ = &default_;
  Lane* last_borrowed_ = nullptr;
  StreamId last_borrowed_id_ = 0;
  std::uint64_t lasting_lanes_made_ = 0;
  Epoch now_ = kClean + 1;
};

}  // namespace gpuheap
