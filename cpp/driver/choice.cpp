#include "driver/choice.hpp"

#include <atomic>
#include <cstdlib>

#include "base/error.hpp"
#include "base/lazy.hpp"
#include "base/text.hpp"
#include "driver/cuda/api.hpp"

namespace gpuheap {
namespace {

std::atomic<std::optional<DriverKind>> chosen;

}  // namespace

UsableDriver find_usable_driver() {
  try {
    cuda_device_count();
    return {DriverKind::Cuda};
  } catch (const Error& problem) {
    // In a forked child CUDA stops working. Host memory must not take its place there.
    check_not_forked();
    const std::string cause = problem.what();
    const bool has_gpu = cuda_version() && cause.find("CUDA_ERROR_NO_DEVICE") == std::string::npos;
    return {DriverKind::Host, has_gpu ? "gpuheap uses host memory, not the GPU. " + cause : ""};
  }
}

DriverKind driver_kind(std::string_view name) {
  const std::string plain = normalised(name);
  if (plain == "cuda") return DriverKind::Cuda;
  if (plain == "host") return DriverKind::Host;
  throw InvalidArgument("Unknown driver '" + std::string(name) + "'. Use 'cuda' or 'host'.");
}

DriverKind default_driver() {
  if (const std::optional<DriverKind> kind = chosen.load(std::memory_order_relaxed)) return *kind;
  static constinit Lazy<DriverKind> first_answer;
  return first_answer.get([] {
    const char* name = std::getenv("GPUHEAP_DRIVER");
    if (name != nullptr && *name != '\0') return driver_kind(name);
    const auto [kind, warning] = find_usable_driver();
    if (!warning.empty()) std::fprintf(stderr, "%s\n", warning.c_str());
    return kind;
  });
}

void choose_default_driver(std::optional<DriverKind> kind) { chosen = kind; }

Driver& open_driver(DriverKind kind, int device) {
  return open_driver(kind == DriverKind::Cuda ? "cuda" : "host", device);
}

Driver& current_device(DriverKind kind) {
  if (kind != DriverKind::Cuda) return open_driver(kind, 0);
  check_not_forked();
  CUdevice device = 0;
  // It fails where no context is current, and CUDA's runtime then takes device 0 too.
  if (cuda().cuCtxGetDevice(&device) != CUDA_SUCCESS) device = 0;
  thread_local Driver* latest = nullptr;  // The checker asks on every launch.
  if (latest == nullptr || latest->device() != device) latest = &open_driver(kind, device);
  return *latest;
}

}  // namespace gpuheap
