#pragma once

#include <atomic>
#include <set>
#include <vector>

#include "base/spin_lock.hpp"
#include "driver/driver.hpp"

namespace gpuheap {

// What the process knows of the graph captures on one device. CUDA cannot be asked whether any is
// open, and a wait for the whole device invalidates them all, so every heap pools what it has seen.
class KnownCaptures {
 public:
  struct Capture {
    CaptureId id;
    StreamHandle stream;
    std::shared_ptr<CaptureWatch> watch;  // Outside this class, only for `graph_alive`.
  };

  explicit KnownCaptures(Driver& driver) : driver_(driver) {}

  // A library announces that it may capture from here on, or no longer.
  void announce(bool open) { announced_ += open ? 1 : -1; }
  [[nodiscard]] bool announced() const { return announced_.load(std::memory_order_relaxed) > 0; }

  // Streams that can be asked at any time.
  void add_stream(StreamHandle stream);
  void remove_stream(StreamHandle stream);

  Capture follow(StreamHandle stream, CaptureId id);
  // For a stream that may be destroyed, and so cannot be asked itself.
  std::optional<Capture> open_on(StreamHandle stream) {
    return following() ? find_open(stream) : std::nullopt;
  }
  [[nodiscard]] bool following() const { return following_.load(std::memory_order_relaxed); }
  bool any_open();

 private:
  std::optional<Capture> find_open(StreamHandle stream);
  void drop_ended();

  Driver& driver_;
  std::atomic<int> announced_{0};
  std::atomic<bool> following_{false};
  SpinLock lock_;
  std::set<StreamHandle> streams_;
  std::vector<Capture> open_;
};

}  // namespace gpuheap
