#pragma once

// The order that a program asks for. The checker hears of these calls, and of none that gpuheap
// makes for its own ends.

#include "base/calling_thread.hpp"
#include "base/error.hpp"
#include "driver/known_captures.hpp"
#include "record/work_observer.hpp"

namespace gpuheap {

// Other libraries know a CUDA event by its handle.
inline Address number_of(const Fence& event) {
  return event.handle() != 0 ? event.handle() : address_of(&event);
}

// Null in a capture too, where events order nothing but the graph.
inline WorkObserver* observer_of(Driver& device, StreamHandle stream) {
  WorkObserver* observer = work_observer(kind_of(device));
  const bool hears = observer != nullptr && device.streams().capture_id(stream) == kNoCapture;
  return hears ? observer : nullptr;
}

inline void tell_of_done(Driver& device, Address event) {
  if (WorkObserver* observer = work_observer(kind_of(device))) observer->saw_done(event);
}

inline std::shared_ptr<Fence> record_event(Driver& device, StreamHandle stream) {
  std::shared_ptr<Fence> event = device.streams().mark(stream);
  if (WorkObserver* observer = observer_of(device, stream)) {
    observer->recorded(number_of(*event), {&device, stream});
  }
  return event;
}

inline void wait_for_event(Driver& device, StreamHandle stream,
                           const std::shared_ptr<Fence>& event) {
  device.streams().wait_for(stream, event);
  if (WorkObserver* observer = observer_of(device, stream)) {
    observer->waits_for(number_of(*event), {&device, stream});
  }
}

// These two wait on the host.
inline void synchronize(Driver& device, StreamHandle stream) {
  if (WorkObserver* observer = observer_of(device, stream)) {
    observer->recorded(this_threads_event(), {&device, stream});
  }
  device.streams().synchronize(stream);
  tell_of_done(device, this_threads_event());
}

inline void synchronize(Driver& device, Fence& event) {
  if (WorkObserver* observer = work_observer(kind_of(device))) observer->will_await_event();
  event.wait();
  tell_of_done(device, number_of(event));
}

inline bool is_done(Driver& device, Fence& event) {
  const bool done = event.passed();
  if (done) tell_of_done(device, number_of(event));
  return done;
}

// Holds back later work on `stream` until the work that `other` has now is done.
//
// A capturing stream waits only within its capture: the rest is ordered by where the graph is
// launched. A stream that is not capturing cannot wait for one that is, and the result is false.
inline bool order_after(Driver& device, StreamHandle stream, Driver& other_device,
                        StreamHandle other) {
  const bool same_handle = std::max(stream, kLegacyStream) == std::max(other, kLegacyStream);
  if (same_handle && &device == &other_device) return true;
  HostFunction::forbid("name a stream");
  const CaptureId capture = device.streams().capture_id(stream);
  if (capture != other_device.streams().capture_id(other)) return capture != kNoCapture;
  const Waiting waiting;
  wait_for_event(device, stream, record_event(other_device, other));
  return true;
}

// The same for the work of every stream of the device.
inline void order_after_device(Driver& device, StreamHandle stream) {
  HostFunction::forbid("name a stream");
  const Waiting waiting;
  const std::shared_ptr<Fence> fence = device.captures().fence_device();
  if (fence == nullptr) throw Error("The device cannot be waited for during a capture.");
  if (WorkObserver* observer = work_observer(kind_of(device))) {
    observer->recorded(number_of(*fence), {&device, kEveryStream});
  }
  wait_for_event(device, stream, fence);
}

}  // namespace gpuheap
