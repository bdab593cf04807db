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
  [[nodiscard]] bool has_primary() const { return primary_ != nullptr; }
  bool is_primary(CUcontext context) const { return context != nullptr && context == primary_; }
  // Makes a program's own context stand for the primary one, unless that is in use. The caller
  // must see that context's end coming, and call `let_go` first.
  void adopt(CUcontext own);
  void let_go();  // The next call that needs a primary context retains it anew.
  CUcontext of(StreamHandle stream);
  Context current();

 private:
  [[gnu::noinline]] Context classify(CUcontext current);
  [[nodiscard]] bool is_primary_in_use() const;

  const CudaApi& api_ = cuda();
  CUdevice handle_ = 0;
  std::mutex changing_;
  bool is_adopted_ = false;
  std::atomic<CUcontext> primary_{nullptr};
  std::atomic<bool>& met_separate_;
};

}  // namespace gpuheap
