#pragma once

// All that gpuheap asks of a device. `cuda` and `host` implement it, and one contract suite holds
// both to it. Every call is thread-safe, works with no context current, and leaves graph captures
// intact, except where it says otherwise.

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/rows.hpp"

namespace gpuheap {

// Pages, reservations and segments come in multiples of this, and are aligned to it.
inline constexpr std::size_t kGranule = 2 * MiB;

// CUDA puts an upload of up to this size into the stream's own queue, and so never waits for it.
inline constexpr std::size_t kLargestInlineUpload = 64 * KiB;

using StreamHandle = std::uintptr_t;
inline constexpr StreamHandle kDefaultStream = 0;
inline constexpr StreamHandle kLegacyStream = 1;     // The default stream by its other name.
inline constexpr StreamHandle kPerThreadStream = 2;  // A different stream in each thread.

constexpr StreamHandle resolve_default(StreamHandle stream, bool per_thread) {
  return stream == kDefaultStream && per_thread ? kPerThreadStream : stream;
}

using StreamId = std::uint64_t;   // Unlike a handle, never used for a second stream.
using CaptureId = std::uint64_t;  // Likewise.
inline constexpr CaptureId kNoCapture = 0;

// Physical memory. It can be mapped at several addresses at once, but only whole.
struct Page {
  std::uint64_t handle = 0;
  std::size_t size = 0;
  std::uint64_t serial = 0;  // A heap numbers its pages, because the driver reuses handles.
};

// A page on its way to another process. Whoever holds this closes the descriptor.
struct ExportedPage {
  int descriptor = -1;
  std::uint64_t offset = 0;
  std::size_t size = 0;
};

struct DeviceInfo {
  std::string name;
  std::size_t total_bytes = 0;
  bool virtual_memory = false;  // Without it there are no pages, only segments.
  bool queues_fill = false;     // Whether queuing work waits while the stream has too much.
  std::string bus_id;  // Names the card to other libraries, which number the cards differently.
};

// Passes once the work that was queued before it is done.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual bool passed() = 0;
  virtual void wait();
  virtual bool lost() { return false; }  // It will never pass: see `FenceRecorder`.
  [[nodiscard]] virtual std::uintptr_t handle() const { return 0; }  // Its CUDA event, if any.
};

// What the driver itself knows of an address, whoever allocated it.
struct KnownMemory {
  enum class Kind : std::uint8_t { Unknown, Pinned, Managed, OnDevice };

  Kind kind = Kind::Unknown;
  int device = 0;
  Span allocation;
};

// Follows one graph capture. Both questions stay safe to ask after its stream is destroyed.
class CaptureWatch {
 public:
  virtual ~CaptureWatch() = default;
  virtual bool capturing() = 0;
  virtual bool graph_alive() = 0;  // Until the graph is destroyed and its last launch is done.
};

// A context of the device, which decides what stream 0 is and what a fence over the device covers.
enum class Context : std::uint8_t {
  Primary,   // The libraries' and gpuheap's. Also stands for no context of this device.
  Green,     // A share of the primary one, with a default stream of its own.
  Separate,  // One that the program has made. No fence of the primary context covers its work.
};

class FenceRecorder;
class KnownCaptures;

class Driver {
 public:
  explicit Driver(int device);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual const DeviceInfo& info() const = 0;
  virtual std::size_t free_bytes() = 0;

  // The calling thread's. The special stream handles name the streams of that context.
  virtual Context current_context() { return Context::Primary; }
  [[nodiscard]] bool has_met_separate_context() const {
    return met_separate_context_.load(std::memory_order_relaxed);
  }
  // Covers every stream of the current context, which is a separate one, and outlives it.
  virtual std::unique_ptr<Fence> fence_separate_context() { return nullptr; }

  virtual Address reserve(std::size_t size) = 0;
  virtual void unreserve(Span reservation) = 0;
  virtual std::optional<Page> create_page(std::size_t size) = 0;  // Empty if the device is full.
  virtual void release_page(Page page) = 0;
  // Maps the pages side by side, all or none.
  virtual void map(Address at, std::span<const Page> pages) = 0;
  // Does not wait: work that still uses the addresses faults.
  virtual void unmap(Span pages) = 0;
  // Lets another device's kernels use what is mapped, now and later.
  virtual void allow_peer(int peer) = 0;
  virtual ExportedPage export_page(Page page) = 0;
  virtual Page import_page(const ExportedPage& page) = 0;

  // Memory at a fixed address of the driver's choosing. Empty if the device is full.
  virtual std::optional<Address> allocate_segment(std::size_t size) = 0;
  // May wait for the whole device, which invalidates an open capture.
  virtual void free_segment(Span segment) = 0;

  // Host memory that every device can reach. Giving it back waits as `free_segment` does.
  virtual std::optional<Address> allocate_pinned(std::size_t size) = 0;
  virtual void free_pinned(Span memory) = 0;
  virtual KnownMemory identify(Address address) = 0;

  // These queue work on a stream. Both ends of a copy have the same shape.
  virtual void fill(const Rows& memory, std::uint8_t value, StreamHandle stream) = 0;
  // Into pageable memory it may wait for the stream. It does not read pageable memory.
  virtual void copy(const Rows& to, const Rows& from, StreamHandle stream) = 0;
  virtual void copy_from_peer(const Rows& to, Driver& peer, const Rows& from,
                              StreamHandle stream) = 0;
  // The source is read before this returns, for which it may wait for the stream, unless the rows
  // have no gaps and fit `kLargestInlineUpload`.
  virtual void upload_pageable(const Rows& to, Address from, StreamHandle stream) = 0;

  virtual StreamHandle create_stream() = 0;
  virtual void destroy_stream(StreamHandle stream) = 0;  // Its queued work still runs.
  virtual StreamId stream_id(StreamHandle stream) = 0;   // Invalidates the stream's capture.
  virtual void call(StreamHandle stream, std::function<void()> function) = 0;
  virtual void synchronize(StreamHandle stream) = 0;

  // A capturing stream is never idle, and cannot be fenced: the result is null.
  virtual bool idle(StreamHandle stream) = 0;
  virtual std::unique_ptr<Fence> fence(StreamHandle stream) = 0;
  // Covers every stream, destroyed ones too. It invalidates an open capture: the result is null
  // if the driver can tell that one is open, but often it cannot. Call it through `captures()`.
  virtual std::unique_ptr<Fence> fence_device() = 0;

  // A fence to be given to `wait_for`. In a capture that is all it is good for.
  virtual std::shared_ptr<Fence> mark(StreamHandle stream) = 0;
  // The same for another library's event, which must outlive it.
  virtual std::shared_ptr<Fence> borrow_event(std::uintptr_t handle) = 0;
  // Holds back the stream's later work. The fence may be another device's.
  virtual void wait_for(StreamHandle stream, const std::shared_ptr<Fence>& fence) = 0;

  virtual CaptureId capture_id(StreamHandle stream) = 0;
  virtual std::unique_ptr<CaptureWatch> watch_capture(StreamHandle capturing_stream) = 0;
  KnownCaptures& captures() { return *captures_; }
  FenceRecorder& recorder() { return *recorder_; }

  // In a forked child: abandons what belongs to the parent's threads.
  virtual void restart_after_fork();

 protected:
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

// Says where a GPU's reservations should lie from now on. The driver may ignore it.
using AddressHint = Address (*)(std::size_t size);
void set_address_hint(AddressHint hint);

// As 1000 * major + 10 * minor; empty if the library cannot be loaded. Does not initialise CUDA.
std::optional<int> cuda_version();

}  // namespace gpuheap
