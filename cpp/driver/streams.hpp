#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace gpuheap {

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

// Passes once the work that was queued before it is done.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual bool passed() = 0;
  virtual void wait();
  virtual bool lost() { return false; }  // It will never pass: see `FenceRecorder`.
  [[nodiscard]] virtual std::uintptr_t handle() const { return 0; }  // Its CUDA event, if any.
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

// A device's streams, the fences that tell how far they have got, and their graph captures.
class DeviceStreams {
 public:
  virtual ~DeviceStreams() = default;

  // The calling thread's context. The special stream handles name the streams of that context.
  virtual Context current_context() = 0;
  // Covers every stream of the current context, which must be a separate one, and outlives it.
  virtual std::unique_ptr<Fence> fence_separate_context() = 0;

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
  // Once it has passed, no graph that was destroyed by now is alive. Null if none needs asking.
  virtual std::unique_ptr<Fence> fence_destroyed_graphs() { return nullptr; }
};

}  // namespace gpuheap
