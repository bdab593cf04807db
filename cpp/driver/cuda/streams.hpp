#pragma once

#include <vector>

#include "base/spin_lock.hpp"
#include "driver/cuda/contexts.hpp"

namespace gpuheap {

// Events are recycled, since making one costs more than recording it, and a copy may need one.
class EventPool {
 public:
  CUevent take(CUcontext primary);
  void give_back(CUevent event);
  void forget_all();
  // How many times that was called. An event from before is gone, and so is the work before it.
  [[nodiscard]] unsigned generation() const { return generation_; }

 private:
  SpinLock lock_;
  std::vector<CUevent> spare_;
  std::atomic<unsigned> generation_{0};
};

class CudaStreams final : public DeviceStreams {
 public:
  explicit CudaStreams(CudaContexts& contexts) : contexts_(contexts) {}

  EventPool& events() { return events_; }

  Context current_context() override { return contexts_.current(); }
  std::unique_ptr<Fence> fence_separate_context() override;
  StreamHandle create_stream() override;
  void destroy_stream(StreamHandle stream) override;
  StreamId stream_id(StreamHandle stream) override;
  void call(StreamHandle stream, std::function<void()> function) override;
  void synchronize(StreamHandle stream) override;
  bool idle(StreamHandle stream) override;
  std::unique_ptr<Fence> fence(StreamHandle stream) override;
  std::unique_ptr<Fence> fence_device() override;
  std::shared_ptr<Fence> mark(StreamHandle stream) override;
  std::shared_ptr<Fence> borrow_event(std::uintptr_t handle) override;
  void wait_for(StreamHandle stream, const std::shared_ptr<Fence>& fence) override;
  CaptureId capture_id(StreamHandle stream) override;
  std::unique_ptr<CaptureWatch> watch_capture(StreamHandle capturing_stream) override;
  std::unique_ptr<Fence> fence_destroyed_graphs() override;

 private:
  std::unique_ptr<Fence> record(StreamHandle stream);
  template <class Call>
  auto on_stream(StreamHandle stream, Call call);

  const CudaApi& api_ = cuda();
  CudaContexts& contexts_;
  EventPool events_;
};

}  // namespace gpuheap
