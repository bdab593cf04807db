#pragma once

// The checker's kernel is compiled where it runs, so that gpuheap's build needs no toolkit.

#include <string>

namespace gpuheap {

// Gives machine code, which unlike PTX loads on a driver that is older than NVRTC. `nvrtc` is the
// open library, and `capability` is 90 for 9.0.
std::string compile_sweep_kernel(void* nvrtc, int capability);

}  // namespace gpuheap
