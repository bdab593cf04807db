#pragma once

#include <optional>

#include "driver/cuda/cuda_driver.hpp"

namespace gpuheap::shim {

// Another process's block, which the program has opened with cudaIpcOpenMemHandle.
struct OpenedBlock {
  Span span;
  CudaDriver* driver;
  std::uint64_t serial;
};
std::optional<OpenedBlock> opened_block_around(Address address);

}  // namespace gpuheap::shim
