#pragma once

#include <atomic>
#include <set>
#include <vector>

#include "base/error.hpp"
#include "base/spin_lock.hpp"
#include "driver/driver.hpp"

namespace gpuheap {

// A count of the captures that have ended in this process. A graph can name only the blocks that
// were made in an era before the end of its capture.
using Era = std::uint64_t;

// A capture that gpuheap knows from a library's word, and not from the driver.
class DeclaredCapture final : public CaptureWatch {
 public:
  bool capturing() override { return capturing_; }
  bool graph_alive() override { return graph_alive_; }

  void end() { capturing_ = false; }
  void drop_graph() { capturing_ = graph_alive_ = false; }

 private:
  std::atomic<bool> capturing_{true};
  std::atomic<bool> graph_alive_{true};
};

// What the process knows of the graph captures on one device, and of the graphs that they made.
// CUDA cannot be asked whether any capture is open, and a fence over the device invalidates them
// all. So the libraries declare theirs beforehand, and every heap adds those that it comes across.
class KnownCaptures {
 public:
  struct Capture {
    CaptureId id;
    StreamHandle stream;
    std::shared_ptr<CaptureWatch> watch;  // Outside this class, only for `graph_alive`.
  };

  explicit KnownCaptures(Driver& driver) : driver_(driver) {}

  // Once this returns, the caller may begin a capture: every `unless_open` has ended.
  std::shared_ptr<DeclaredCapture> declare();
  bool any_declared();
  // The process has loaded a library that begins captures without a word.
  static void expect_undeclared() { expects_undeclared_ = true; }
  static bool expects_undeclared() { return expects_undeclared_; }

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

  // Makes a driver call that would invalidate a capture, and keeps new ones from being declared
  // meanwhile. While a capture is open it makes no call, and returns false or null.
  template <class Call>
  auto unless_open(Call call) -> decltype(call()) {
    ++guarded_calls_;
    const Rollback done([&] { --guarded_calls_; });
    if (any_open()) return {};
    return call();
  }
  std::unique_ptr<Fence> fence_device() {
    return unless_open([&] { return driver_.fence_device(); });
  }

  // Asking a stream invalidates a capture that begins on it at that moment. False if one might.
  bool surely_idle(StreamHandle stream) {
    ++guarded_calls_;
    const Rollback done([&] { --guarded_calls_; });
    return !following_ && driver_.idle(stream);
  }

  // The era of a block that is made now.
  Era era() {
    if (following()) [[unlikely]] {
      notice_ends();
    }
    return era_.load(std::memory_order_relaxed);
  }
  // Whether a graph that is still alive may name a block of that era. It makes no driver call.
  bool may_name(Era born) {
    return born < named_before_.load(std::memory_order_relaxed) && born < forget_dead_graphs();
  }

  Era named_before() { return named_before_ == 0 ? 0 : forget_dead_graphs(); }

  // The same for pinned memory, which belongs to every device.
  static Era era_on_all_devices();
  static bool any_device_may_name(Era born);
  static void forget_devices_after_fork() { with_graphs_ = nullptr; }

 private:
  struct Graph {
    Era names_before;
    std::shared_ptr<CaptureWatch> watch;
  };

  void add_open(Capture capture);
  std::optional<Capture> find_open(StreamHandle stream);
  [[gnu::noinline]] void notice_ends();
  void drop_ended();
  [[gnu::noinline]] Era forget_dead_graphs();

  static std::atomic<bool> expects_undeclared_;
  static std::atomic<Era> era_;
  // The devices that have seen a capture. A list that only grows needs no lock.
  static std::atomic<KnownCaptures*> with_graphs_;
  KnownCaptures* next_with_graphs_ = nullptr;
  bool listed_ = false;

  Driver& driver_;
  std::atomic<int> guarded_calls_{0};
  std::atomic<bool> following_{false};
  std::atomic<Era> named_before_{0};  // Never too low, so that most frees need not take the lock.
  SpinLock lock_;
  std::set<StreamHandle> streams_;
  std::vector<Capture> open_;
  std::vector<Graph> graphs_;  // Oldest first.
};

}  // namespace gpuheap
