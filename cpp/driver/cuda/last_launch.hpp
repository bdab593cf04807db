#pragma once

#include "base/error.hpp"
#include "driver/cuda/api.hpp"

namespace gpuheap {

// An event behind the latest launch of an executable graph. Its launches follow each other, so this
// covers them all, and it takes no place in the stream's queue.
class LastLaunch {
 public:
  explicit LastLaunch(CUstream stream) {
    GPUHEAP_CUDA(cuStreamGetCtx, stream, &context_);
    const CudaScope scope(context_);
    GPUHEAP_CUDA(cuEventCreate, &event_, CU_EVENT_DISABLE_TIMING);
    Rollback destroy_event([&] { cuda().cuEventDestroy(event_); });
    GPUHEAP_CUDA(cuEventRecord, event_, stream);
    destroy_event.dismiss();
  }
  LastLaunch(const LastLaunch&) = delete;
  LastLaunch& operator=(const LastLaunch&) = delete;
  ~LastLaunch() { ask(cuda().cuEventDestroy); }

  // False for a stream of another context.
  bool move_behind(CUstream stream) { return cuda().cuEventRecord(event_, stream) == CUDA_SUCCESS; }

  // Nothing runs any more in a context that is lost.
  bool is_over() { return ask(cuda().cuEventQuery) != CUDA_ERROR_NOT_READY; }

  // Returns whether it was in that context, which then takes the event along.
  bool end_with(CUcontext ending) {
    if (context_ == ending) event_ = nullptr;
    return context_ == ending;
  }

 private:
  CUresult ask(CUresult (*call)(CUevent)) noexcept {
    CUresult result = CUDA_ERROR_INVALID_HANDLE;
    if (event_ == nullptr) return result;
    ignoring_errors([&] {
      const CudaScope scope(context_);
      result = call(event_);
    });
    return result;
  }

  CUcontext context_ = nullptr;
  CUevent event_ = nullptr;
};

}  // namespace gpuheap
