#include "driver/host_driver.hpp"

#include <charconv>
#include <cstdlib>
#include <utility>

#include "base/calling_thread.hpp"
#include "base/error.hpp"

namespace gpuheap {

int host_device_count() {
  constexpr int kMostDevices = 64;
  const char* variable = std::getenv("GPUHEAP_HOST_DEVICES");
  const std::string_view text = variable != nullptr ? variable : "";
  if (text.empty()) return 1;
  int count = 0;
  const char* end = std::from_chars(text.begin(), text.end(), count).ptr;
  if (end != text.end() || count < 1 || count > kMostDevices) {
    throw InvalidArgument("GPUHEAP_HOST_DEVICES must be a number from 1 to " +
                          std::to_string(kMostDevices) + ", not '" + std::string(text) + "'.");
  }
  return count;
}

HostDriver::HostDriver(int device, bool virtual_memory)
    : Driver(device), info_{"host memory", HostMemory::kUsualCapacity, virtual_memory} {}

void HostDriver::restart_after_fork() {
  Driver::restart_after_fork();
  memory_ = new HostMemory(info_.total_bytes);
  streams_ = new HostStreams;
}

void HostDriver::resize(std::size_t total_bytes) {
  memory_->resize(total_bytes);
  info_.total_bytes = total_bytes;
}

long HostDriver::before_call(long n, std::function<void()> event) {
  const long still_to_go = std::max(calls_until_event_.exchange(0), 0L);
  if (n <= 0) return still_to_go;
  event_ = std::move(event);
  calls_until_event_ = n;
  return still_to_go;
}

long HostDriver::fail_call(long n) {
  return before_call(n, [] { throw Error("The host driver failed a call on request."); });
}

long HostDriver::lose_context_at_call(long n) {
  return before_call(n, [this] { streams_->abandon_work(); });
}

void HostDriver::require_context() const {
  if (streams_->abandoned()) throw Error("The host driver lost its context on request.");
}

void HostDriver::count_call() {
  HostFunction::forbid("call the driver");
  const bool armed = calls_until_event_.load(std::memory_order_relaxed) > 0;
  if (armed && --calls_until_event_ == 0) std::exchange(event_, nullptr)();  // It may set the next.
  require_context();
}

// Abandoned work counts as done, so a wait must ask afterwards whether it really ran.
class HostDriver::CountedFence final : public Fence {
 public:
  CountedFence(HostDriver& driver, std::shared_ptr<Fence> fence)
      : driver_(driver), fence_(std::move(fence)) {}

  bool passed() override {
    const bool passed = fence_->passed();
    driver_.count_call();
    return passed;
  }

  void wait() override {
    driver_.count_call();
    fence_->wait();
    driver_.require_context();
  }

  [[nodiscard]] const std::shared_ptr<Fence>& uncounted() const { return fence_; }

 private:
  HostDriver& driver_;
  std::shared_ptr<Fence> fence_;
};

std::unique_ptr<Fence> HostDriver::counted(std::shared_ptr<Fence> fence) {
  return fence != nullptr ? std::make_unique<CountedFence>(*this, std::move(fence)) : nullptr;
}

void HostDriver::synchronize(StreamHandle stream) {
  queues().synchronize(stream);
  require_context();
}

// It is the device that waits, and that makes no call.
void HostDriver::wait_for(StreamHandle stream, const std::shared_ptr<Fence>& fence) {
  const auto* ours = dynamic_cast<const CountedFence*>(fence.get());
  queues().run(stream, [fence = ours != nullptr ? ours->uncounted() : fence] { fence->wait(); });
}

HostMemory& HostDriver::memory() {
  count_call();
  return *memory_;
}

HostMemory& HostDriver::pages() {
  if (!info_.virtual_memory) throw Error("This device lacks the virtual-memory calls.");
  return memory();
}

HostStreams& HostDriver::queues() {
  count_call();
  return *streams_;
}

}  // namespace gpuheap
