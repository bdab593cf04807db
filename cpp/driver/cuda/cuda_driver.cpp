#include "driver/cuda/cuda_driver.hpp"

#include <array>

namespace gpuheap {

CudaDriver::CudaDriver(int device)
    : Driver(device), contexts_(device, met_separate_context_), memory_(contexts_, device) {
  parts_ = {&memory_, &streams_, &copies_};
  std::array<char, 256> name{};
  GPUHEAP_CUDA(cuDeviceGetName, name.data(), name.size(), contexts_.device());
  info_.name = name.data();
  if (cuda().cuDeviceGetPCIBusId(name.data(), name.size(), contexts_.device()) == CUDA_SUCCESS) {
    info_.bus_id = name.data();
  }
  GPUHEAP_CUDA(cuDeviceTotalMem, &info_.total_bytes, contexts_.device());
  info_.virtual_memory = memory_.has_pages();
  info_.queues_fill = true;
}

}  // namespace gpuheap
