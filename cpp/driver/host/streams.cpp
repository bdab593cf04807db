#include "driver/host/streams.hpp"

#include "base/error.hpp"

namespace gpuheap {
namespace {

// Abandoned work counts as done, so a wait must ask afterwards whether it really ran.
class CountedFence final : public Fence {
 public:
  CountedFence(HostContext& context, std::shared_ptr<Fence> fence)
      : context_(context), fence_(std::move(fence)) {}

  bool passed() override {
    const bool passed = fence_->passed();
    context_.begin_call();
    return passed;
  }

  void wait() override {
    context_.begin_call();
    fence_->wait();
    context_.throw_if_lost();
  }

  [[nodiscard]] const std::shared_ptr<Fence>& uncounted() const { return fence_; }

 private:
  HostContext& context_;
  std::shared_ptr<Fence> fence_;
};

}  // namespace

std::unique_ptr<Fence> HostStreams::counted(std::shared_ptr<Fence> fence) {
  return fence != nullptr ? std::make_unique<CountedFence>(context_, std::move(fence)) : nullptr;
}

void HostStreams::synchronize(StreamHandle stream) {
  queues().synchronize(stream);
  context_.throw_if_lost();
}

// It is the device that waits, and that makes no call.
void HostStreams::wait_for(StreamHandle stream, const std::shared_ptr<Fence>& fence) {
  const auto* ours = dynamic_cast<const CountedFence*>(fence.get());
  queues().run(stream, [fence = ours != nullptr ? ours->uncounted() : fence] { fence->wait(); });
}

std::shared_ptr<Fence> HostStreams::borrow_event(std::uintptr_t /*handle*/) {
  throw InvalidArgument("A CUDA event cannot be used with the host driver.");
}

}  // namespace gpuheap
