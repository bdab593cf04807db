#include "driver/driver.hpp"

#include <map>
#include <mutex>

#include "base/error.hpp"
#include "base/spin_lock.hpp"
#include "driver/cuda/api.hpp"
#include "driver/cuda/cuda_driver.hpp"
#include "driver/fence_recorder.hpp"
#include "driver/host/host_driver.hpp"
#include "driver/known_captures.hpp"

namespace gpuheap {
namespace {

struct OpenDrivers {
  SpinLock lock;
  std::map<int, CudaDriver> cuda;
  std::map<int, HostDriver> host;
};

OpenDrivers& open_drivers = *new OpenDrivers;

void restart_in_child() {
  note_fork_in_child();
  for (auto& [device, driver] : open_drivers.cuda) driver.restart_after_fork();
  for (auto& [device, driver] : open_drivers.host) driver.restart_after_fork();
  open_drivers.lock.unlock();
}

}  // namespace

ForkHandlers driver_fork_handlers() {
  return {[] { open_drivers.lock.lock(); }, [] { open_drivers.lock.unlock(); }, restart_in_child};
}

void Fence::wait() {
  for (Backoff backoff; !passed();) backoff.pause();
}

Driver::Driver(int device)
    : device_(device), captures_(new KnownCaptures(*this)), recorder_(new FenceRecorder(*this)) {}

void Driver::restart_after_fork() {
  captures_ = new KnownCaptures(*this);
  recorder_ = new FenceRecorder(*this);
}

int device_count(std::string_view name) {
  if (name == "cuda") return cuda_device_count();
  if (name == "host") return host_device_count();
  throw InvalidArgument("Unknown driver '" + std::string(name) + "'. Use 'cuda' or 'host'.");
}

Driver& open_driver(std::string_view name, int device) {
  const int count = device_count(name);
  if (device < 0 || device >= count) {
    throw InvalidArgument("There is no device " + std::to_string(device) + ": the " +
                          std::string(name) + " driver has " + std::to_string(count) +
                          ", numbered from 0.");
  }
  const std::lock_guard guard(open_drivers.lock);
  if (name == "cuda") return open_drivers.cuda.try_emplace(device, device).first->second;
  return open_drivers.host.try_emplace(device, device).first->second;
}

}  // namespace gpuheap
