// The CUDA driver: the primary context, and the others that a program makes current.

#include "driver/cuda_driver.hpp"

namespace gpuheap {

CUcontext CudaDriver::context() {
  check_not_forked();
  std::call_once(retained_, [&] {
    CUcontext primary = nullptr;
    GPUHEAP_CUDA(cuDevicePrimaryCtxRetain, &primary, handle_);
    context_ = primary;
  });
  return context_;
}

Context CudaDriver::current_context() {
  check_not_forked();
  CUcontext current = nullptr;
  api_.cuCtxGetCurrent(&current);
  if (current == context_.load(std::memory_order_relaxed) || current == nullptr) [[likely]] {
    return Context::Primary;
  }
  return classify(current);
}

// Nothing is remembered about a handle, because a destroyed context's is used again.
Context CudaDriver::classify(CUcontext current) {
  const Unwatched own_calls;
  CUdevice device = 0;
  if (api_.cuCtxGetDevice(&device) != CUDA_SUCCESS || device != handle_) return Context::Primary;
  if (context_ == nullptr) {
    // A program that has only contexts of its own must not be given the primary one by this call.
    unsigned flags = 0;
    int active = 0;
    GPUHEAP_CUDA(cuDevicePrimaryCtxGetState, handle_, &flags, &active);
    if (active != 0 && current == context()) return Context::Primary;
  }
  CUgreenCtx green = nullptr;
  if (api_.cuStreamGetGreenCtx != nullptr) api_.cuStreamGetGreenCtx(CU_STREAM_LEGACY, &green);
  if (green != nullptr) return Context::Green;
  met_separate_context_ = true;
  return Context::Separate;
}

CUcontext CudaDriver::context_of(StreamHandle stream) {
  if (stream > kPerThreadStream || current_context() == Context::Primary) return context();
  CUcontext current = nullptr;
  GPUHEAP_CUDA(cuCtxGetCurrent, &current);
  return current;
}

}  // namespace gpuheap
