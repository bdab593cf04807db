#pragma once

#include "base/error.hpp"
#include "driver/host/context.hpp"

namespace gpuheap {

// The queues of a host device, with each use of them counted as a driver call.
class HostStreams final : public DeviceStreams {
 public:
  explicit HostStreams(HostContext& context) : context_(context) {}

  Context current_context() override { return Context::Primary; }
  std::unique_ptr<Fence> fence_separate_context() override { return nullptr; }
  StreamHandle create_stream() override { return queues().create(); }
  void destroy_stream(StreamHandle stream) override { queues().destroy(stream); }
  StreamId stream_id(StreamHandle stream) override { return queues().id(stream); }
  void call(StreamHandle stream, std::function<void()> function) override {
    queues().call(stream, std::move(function));
  }

  void synchronize(StreamHandle stream) override {
    queues().synchronize(stream);
    context_.throw_if_lost();
  }

  bool idle(StreamHandle stream) override { return queues().idle(stream); }
  std::unique_ptr<Fence> fence(StreamHandle stream) override {
    return counted(queues().fence(stream));
  }
  std::unique_ptr<Fence> fence_device() override { return counted(queues().fence_all()); }
  std::shared_ptr<Fence> mark(StreamHandle stream) override {
    return counted(queues().mark(stream));
  }

  std::shared_ptr<Fence> borrow_event(std::uintptr_t /*handle*/) override {
    throw InvalidArgument("A CUDA event cannot be used with the host driver.");
  }

  // It is the device that waits, and that makes no call.
  void wait_for(StreamHandle stream, const std::shared_ptr<Fence>& fence) override {
    const auto* ours = dynamic_cast<const CountedFence*>(fence.get());
    queues().run(stream, [fence = ours != nullptr ? ours->uncounted : fence] { fence->wait(); });
  }

  CaptureId capture_id(StreamHandle stream) override { return queues().capture_id(stream); }
  std::unique_ptr<CaptureWatch> watch_capture(StreamHandle stream) override {
    return queues().watch_capture(stream);
  }

 private:
  // Abandoned work counts as done, so a wait must ask afterwards whether it really ran.
  struct CountedFence final : Fence {
    CountedFence(HostContext& counter, std::shared_ptr<Fence> fence)
        : context(counter), uncounted(std::move(fence)) {}

    bool passed() override {
      const bool passed = uncounted->passed();
      context.begin_call();
      return passed;
    }

    void wait() override {
      context.begin_call();
      uncounted->wait();
      context.throw_if_lost();
    }

    HostContext& context;
    std::shared_ptr<Fence> uncounted;
  };

  HostQueues& queues() { return context_.begin_call(); }

  std::unique_ptr<Fence> counted(std::shared_ptr<Fence> fence) {
    return fence != nullptr ? std::make_unique<CountedFence>(context_, std::move(fence)) : nullptr;
  }

  HostContext& context_;
};

}  // namespace gpuheap
