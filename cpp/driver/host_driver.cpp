#include "driver/host_driver.hpp"

#include <charconv>
#include <cstdlib>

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
    : Driver(device), info_{"host memory", HostMemory::kCapacity, virtual_memory} {}

void HostDriver::restart_after_fork() {
  Driver::restart_after_fork();
  memory_ = new HostMemory;
  streams_ = new HostStreams;
}

void HostDriver::count_call() {
  HostFunction::forbid("call the driver");
  if (calls_until_failure_.load(std::memory_order_relaxed) <= 0) return;
  if (--calls_until_failure_ == 0) throw Error("The host driver failed a call on request.");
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
