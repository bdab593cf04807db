#include "driver/cuda/contexts.hpp"

namespace gpuheap {

CudaContexts::CudaContexts(int device, std::atomic<bool>& met_separate)
    : met_separate_(met_separate) {
  GPUHEAP_CUDA(cuDeviceGet, &handle_, device);
}

CUcontext CudaContexts::primary() {
  check_not_forked();
  std::call_once(retained_, [&] {
    CUcontext retained = nullptr;
    GPUHEAP_CUDA(cuDevicePrimaryCtxRetain, &retained, handle_);
    primary_ = retained;
  });
  return primary_;
}

Context CudaContexts::current() {
  check_not_forked();
  CUcontext current = nullptr;
  api_.cuCtxGetCurrent(&current);
  if (current == primary_.load(std::memory_order_relaxed) || current == nullptr) [[likely]] {
    return Context::Primary;
  }
  return classify(current);
}

// Nothing is remembered about a handle, because a destroyed context's is used again.
Context CudaContexts::classify(CUcontext current) {
  const Unwatched own_calls;
  CUdevice device = 0;
  if (api_.cuCtxGetDevice(&device) != CUDA_SUCCESS || device != handle_) return Context::Primary;
  if (primary_ == nullptr) {
    // A program that has only contexts of its own must not be given the primary one by this call.
    unsigned flags = 0;
    int active = 0;
    GPUHEAP_CUDA(cuDevicePrimaryCtxGetState, handle_, &flags, &active);
    if (active != 0 && current == primary()) return Context::Primary;
  }
  CUgreenCtx green = nullptr;
  if (api_.cuStreamGetGreenCtx != nullptr) api_.cuStreamGetGreenCtx(CU_STREAM_LEGACY, &green);
  if (green != nullptr) return Context::Green;
  met_separate_ = true;
  return Context::Separate;
}

CUcontext CudaContexts::of(StreamHandle stream) {
  if (stream > kPerThreadStream || current() == Context::Primary) return primary();
  CUcontext other = nullptr;
  GPUHEAP_CUDA(cuCtxGetCurrent, &other);
  return other;
}

}  // namespace gpuheap
