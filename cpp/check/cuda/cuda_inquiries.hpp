#pragma once

// What the checker needs to know of another library's streams and kernels.

#include "record/work_observer.hpp"

namespace gpuheap {

// False on the host driver, whose streams never wait for each other unasked.
bool joins_default_stream(Queue queue);

struct KernelFacts {
  struct Parameter {
    std::size_t offset;
    std::size_t size;
  };

  const std::string* name = nullptr;
  std::vector<Parameter> parameters;
};

// Drivers before CUDA 12.4 do not tell a kernel's parameters.
bool can_describe_kernels();
// `handle` is a CUfunction or a CUkernel. Answers are kept until `forget_kernels`.
std::shared_ptr<const KernelFacts> describe_kernel(Address handle, const char* symbol);
void forget_kernels();

}  // namespace gpuheap
