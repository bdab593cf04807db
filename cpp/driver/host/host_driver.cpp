#include "driver/host/host_driver.hpp"

#include <charconv>
#include <cstdlib>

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
    : Driver(device), info_{"host memory", HostMemory::kUsualCapacity, virtual_memory} {
  parts_ = {&memory_, &streams_, &copies_};
}

void HostDriver::restart_after_fork() {
  Driver::restart_after_fork();
  context_.restart_after_fork();
  // The old object is not destroyed, since a thread of the parent may have been changing it.
  std::construct_at(&memory_, context_, info_.total_bytes, info_.virtual_memory);
}

void HostDriver::resize(std::size_t total_bytes) {
  memory_.resize(total_bytes);
  info_.total_bytes = total_bytes;
}

long HostDriver::fail_call(long n) {
  return before_call(n, [] { throw Error("The host driver failed a call on request."); });
}

long HostDriver::lose_context_at_call(long n) {
  return before_call(n, [this] { queues().abandon_work(); });
}

}  // namespace gpuheap
