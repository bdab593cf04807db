#pragma once

#include <atomic>
#include <mutex>

#include "driver/cuda/api.hpp"

namespace gpuheap {

// The contexts of one GPU. gpuheap works in the primary one, as the CUDA runtime and the libraries
// do. Only work on a special stream handle goes to whichever context of the device is current.
class CudaContexts {
 public:
  // `met_separate` is set when `current` first finds a separate context.
  CudaContexts(int device, std::atomic<bool>& met_separate);

  [[nodiscard]] CUdevice device() const { return handle_; }
  CUcontext primary();  // It is made on first use, and costs hundreds of MiB.
  CUcontext of(StreamHandle stream);
  Context current();

 private:
  [[gnu::noinline]] Context classify(CUcontext current);

  const CudaApi& api_ = cuda();
  CUdevice handle_ = 0;
  std::once_flag retained_;
  std::atomic<CUcontext> primary_{nullptr};
  std::atomic<bool>& met_separate_;
};

}  // namespace gpuheap
