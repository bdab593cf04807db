#pragma once

#include "driver/cuda/copies.hpp"
#include "driver/cuda/memory.hpp"
#include "driver/cuda/streams.hpp"
#include "driver/driver.hpp"

namespace gpuheap {

// One GPU, reached through libcuda.
class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int device);

  [[nodiscard]] std::string_view name() const override { return "cuda"; }
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] bool lacks_context() const override { return !contexts_.has_primary(); }

  CudaContexts& contexts() { return contexts_; }
  void forget_events() { streams_.events().forget_all(); }  // Their context has been destroyed.

 private:
  CudaContexts contexts_;
  CudaMemory memory_;
  CudaStreams streams_{contexts_};
  CudaCopies copies_{contexts_};
  DeviceInfo info_;
};

}  // namespace gpuheap
