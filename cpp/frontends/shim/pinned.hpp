#pragma once

#include <cuda.h>

namespace gpuheap::shim {

void forget_pinned_memory_of(CUcontext ended);

}  // namespace gpuheap::shim
