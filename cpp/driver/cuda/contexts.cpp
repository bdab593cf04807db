#include "driver/cuda/contexts.hpp"

#include <utility>

namespace gpuheap {

CudaContexts::CudaContexts(int device, std::atomic<bool>& met_separate)
    : met_separate_(met_separate) {
  GPUHEAP_CUDA(cuDeviceGet, &handle_, device);
}

CUcontext CudaContexts::primary() {
  check_not_forked();
  if (CUcontext known = primary_) return known;
  const std::lock_guard guard(changing_);
  CUcontext retained = primary_;
  if (retained == nullptr) GPUHEAP_CUDA(cuDevicePrimaryCtxRetain, &retained, handle_);
  return primary_ = retained;
}

void CudaContexts::adopt(CUcontext own) {
  const std::lock_guard guard(changing_);
  CUdevice device = 0;
  if (primary_ != nullptr || api_.cuCtxGetDevice(&device) != CUDA_SUCCESS || device != handle_ ||
      is_primary_in_use()) {
    return;
  }
  primary_ = own;
  is_adopted_ = true;
}

void CudaContexts::let_go() {
  const std::lock_guard guard(changing_);
  const bool was_adopted = std::exchange(is_adopted_, false);
  if (primary_.exchange(nullptr) != nullptr && !was_adopted)
    api_.cuDevicePrimaryCtxRelease(handle_);
}

bool CudaContexts::is_primary_in_use() const {
  unsigned flags = 0;
  int active = 0;
  GPUHEAP_CUDA(cuDevicePrimaryCtxGetState, handle_, &flags, &active);
  return active != 0;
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
  // A program that has only contexts of its own must not be given the primary one by this call.
  if (primary_ == nullptr && is_primary_in_use() && current == primary()) return Context::Primary;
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
