#pragma once

// What the adapters, arenas and the checker ask of a GPU apart from a heap's memory. They ask here
// because a plain install has no other binding of libcuda. None of these calls initialises CUDA.

#include <vector>

#include "driver/driver.hpp"

namespace gpuheap {

int started_gpu_count();         // Zero until the program has initialised CUDA.
std::vector<int> gpus_in_use();  // Those whose primary context some library has made.
bool can_access_peer(int reader, int owner);
int compute_capability(int device);  // 90 for 9.0.

// Gives back what `cudaMallocAsync` has cached. If there is any, this waits for the device.
void trim_default_pool(int device);

// A kernel of gpuheap's own in a device's primary context. It stays loaded until the process ends.
struct CudaKernel {
  static CudaKernel load(int device, const void* image, const char* name);

  void push_context() const;
  static void pop_context();

  // The kernel's context must be current, and each of its parameters an integer or a pointer.
  void launch(unsigned blocks, unsigned threads, StreamHandle stream,
              std::vector<std::uint64_t> arguments) const;

  Address context;
  Address function;
};

}  // namespace gpuheap
