#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <string_view>

#include "base/fork_handlers.hpp"
#include "driver/copies.hpp"
#include "driver/memory.hpp"
#include "driver/streams.hpp"

namespace gpuheap {

struct DeviceInfo {
  std::string name;
  std::size_t total_bytes = 0;
  bool virtual_memory = false;  // Without it there are no pages, only segments.
  bool queues_fill = false;     // Whether queuing work waits while the stream has too much.
  std::string bus_id;  // Names the card to other libraries, which number the cards differently.
};

class FenceRecorder;
class KnownCaptures;

// All that gpuheap asks of one device. The drivers `cuda` and `host` implement it, and one contract
// suite tests both. Every call is thread-safe, works with no context current, and leaves graph
// captures intact, except where its comment says otherwise.
class Driver {
 public:
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual const DeviceInfo& info() const = 0;

  // These three references stay valid for as long as the driver, in a forked child too.
  DeviceMemory& memory() { return *parts_.memory; }
  DeviceStreams& streams() { return *parts_.streams; }
  DeviceCopies& copies() { return *parts_.copies; }

  KnownCaptures& captures() { return *captures_; }
  FenceRecorder& recorder() { return *recorder_; }

  // Whether the next use of the device would have to make a context, which takes much memory.
  [[nodiscard]] virtual bool lacks_context() const { return false; }
  // Whether `current_context` has ever answered `Separate`.
  [[nodiscard]] bool has_met_separate_context() const {
    return met_separate_context_.load(std::memory_order_relaxed);
  }

  // In a forked child: abandons what belongs to the parent's threads.
  virtual void restart_after_fork();

 protected:
  struct Parts {
    DeviceMemory* memory = nullptr;
    DeviceStreams* streams = nullptr;
    DeviceCopies* copies = nullptr;
  };

  explicit Driver(int device);

  Parts parts_;  // The derived class owns the parts, and sets this once it has made them.
  std::atomic<bool> met_separate_context_{false};

 private:
  int device_;
  KnownCaptures* captures_;
  FenceRecorder* recorder_;
};

// Drivers live as long as the process, because blocks are freed after static destructors have run.
// For "cuda" both calls initialise CUDA, and throw an error that names the cause if that fails.
Driver& open_driver(std::string_view name, int device);
int device_count(std::string_view name);

// As 1000 * major + 10 * minor; empty if the library cannot be loaded. Does not initialise CUDA.
std::optional<int> cuda_version();

// Whether the program's own calls to the driver go through gpuheap's hooks.
bool is_behind_shim();
void note_behind_shim();
bool is_cuda_loaded();  // It does not load the driver.
// Whether gpuheap hears of the program's captures and launches. That needs no shim.
bool are_calls_watched();
void note_calls_watched();

ForkHandlers driver_fork_handlers();

}  // namespace gpuheap
