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

bool unmap_opened_blocks_of(CUcontext ending);  // False if there were none.

}  // namespace gpuheap::shim
