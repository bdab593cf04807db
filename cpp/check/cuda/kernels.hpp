#pragma once

// Reads the launches of other libraries' kernels, whose names and parameters only the driver knows.

#include "record/work_observer.hpp"

namespace gpuheap {

bool can_describe_kernels();  // Drivers before CUDA 12.4 do not tell a kernel's parameters.

// Returns the kernel's name, and adds to `words` each word of its arguments that may be a pointer.
// `handle` is a CUfunction or a CUkernel. The driver's answers are kept until `forget_kernels`.
const std::string* read_launch(Address handle, const char* symbol, void** arguments, void** extra,
                               std::vector<Word>& words);
void forget_kernels();

}  // namespace gpuheap
