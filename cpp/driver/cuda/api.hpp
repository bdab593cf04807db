#pragma once

// libcuda, opened at run time, so that one build serves machines with and without a GPU.

#include <cuda.h>

#include <atomic>
#include <optional>

#include "base/calling_thread.hpp"
#include "driver/streams.hpp"

namespace gpuheap {

// cuda.h maps some of these names to versioned symbols. Each has that version since CUDA 12.0.
#define GPUHEAP_CUDA_REQUIRED(X)       \
  X(cuCtxGetCurrent)                   \
  X(cuCtxGetDevice)                    \
  X(cuCtxGetFlags)                     \
  X(cuCtxPopCurrent)                   \
  X(cuCtxPushCurrent)                  \
  X(cuCtxSynchronize)                  \
  X(cuDeviceCanAccessPeer)             \
  X(cuDeviceGet)                       \
  X(cuDeviceGetAttribute)              \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGetDefaultMemPool)         \
  X(cuDeviceGetMemPool)                \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetPCIBusId)               \
  X(cuDevicePrimaryCtxGetState)        \
  X(cuDevicePrimaryCtxRelease)         \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuDeviceTotalMem)                  \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventQuery)                      \
  X(cuEventRecord)                     \
  X(cuEventSynchronize)                \
  X(cuGetErrorName)                    \
  X(cuGetErrorString)                  \
  X(cuGraphChildGraphNodeGetGraph)     \
  X(cuGraphExecGetFlags)               \
  X(cuGraphGetNodes)                   \
  X(cuGraphNodeFindInClone)            \
  X(cuGraphNodeGetType)                \
  X(cuGraphReleaseUserObject)          \
  X(cuGraphRetainUserObject)           \
  X(cuGraphUpload)                     \
  X(cuInit)                            \
  X(cuLaunchHostFunc)                  \
  X(cuLaunchKernel)                    \
  X(cuMemAddressFree)                  \
  X(cuMemAddressReserve)               \
  X(cuMemAlloc)                        \
  X(cuMemExportToShareableHandle)      \
  X(cuMemFree)                         \
  X(cuMemFreeHost)                     \
  X(cuMemGetAddressRange)              \
  X(cuMemGetAllocationGranularity)     \
  X(cuMemGetInfo)                      \
  X(cuMemHostAlloc)                    \
  X(cuMemHostRegister)                 \
  X(cuMemHostUnregister)               \
  X(cuMemImportFromShareableHandle)    \
  X(cuMemMap)                          \
  X(cuMemPoolGetAttribute)             \
  X(cuMemPoolTrimTo)                   \
  X(cuMemRelease)                      \
  X(cuMemSetAccess)                    \
  X(cuMemUnmap)                        \
  X(cuMemcpy2DAsync)                   \
  X(cuMemcpy3DPeerAsync)               \
  X(cuMemcpyAsync)                     \
  X(cuMemcpyPeerAsync)                 \
  X(cuMemsetD2D8Async)                 \
  X(cuMemsetD8Async)                   \
  X(cuModuleGetFunction)               \
  X(cuModuleLoadData)                  \
  X(cuPointerGetAttributes)            \
  X(cuStreamCreate)                    \
  X(cuStreamCreateWithPriority)        \
  X(cuStreamDestroy)                   \
  X(cuStreamGetCtx)                    \
  X(cuStreamGetId)                     \
  X(cuStreamIsCapturing)               \
  X(cuStreamQuery)                     \
  X(cuStreamSynchronize)               \
  X(cuStreamWaitEvent)                 \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuUserObjectCreate)

// Null where the driver lacks them.
#define GPUHEAP_CUDA_OPTIONAL(X) \
  X(cuCtxFromGreenCtx)           \
  X(cuCtxRecordEvent)            \
  X(cuCtxSetFlags)               \
  X(cuMemCreate)                 \
  X(cuStreamGetGreenCtx)

struct CudaApi {
#define GPUHEAP_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(*-macro-parentheses)
  GPUHEAP_CUDA_REQUIRED(GPUHEAP_DECLARE)
  GPUHEAP_CUDA_OPTIONAL(GPUHEAP_DECLARE)
#undef GPUHEAP_DECLARE

  // The version that every driver from CUDA 12.0 has; cuda.h now names a later one.
  CUresult (*cuStreamGetCaptureInfo_v2)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                        const CUgraphNode**, std::size_t*) = nullptr;
};

// Loads the library without initialising CUDA. Throws the cause if it cannot be loaded.
const CudaApi& cuda();
void* optional_cuda_call(const char* symbol);  // Null where the driver lacks it.
void* cuda_library();                          // The loader's handle of the real driver.
// Once the driver's symbols lead to hooks, gpuheap needs this to find the functions behind them.
void see_past_hooks(void* (*find_original)(void*));

int cuda_device_count();  // Initialises CUDA.

extern std::atomic<bool> forked_after_cuda;
void note_fork_in_child();
[[noreturn]] void refuse_forked();

// Throws in a child that was forked after CUDA began, where the inherited context is unusable.
inline void check_not_forked() {
  if (forked_after_cuda.load(std::memory_order_relaxed)) [[unlikely]] {
    refuse_forked();
  }
}

// Whether all later CUDA work of the process fails too. Nearly always a kernel has faulted.
bool is_context_lost(CUresult result);

[[noreturn]] void throw_cuda_error(CUresult result, const char* call);

inline void check_cuda(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) [[unlikely]] {
    throw_cuda_error(result, call);
  }
}

#define GPUHEAP_CUDA(name, ...) check_cuda(cuda().name(__VA_ARGS__), #name)

inline CUstream native(StreamHandle stream) { return reinterpret_cast<CUstream>(stream); }

// Makes `context` current, and exempts this thread from the checks that would let an ordinary call
// invalidate a capture that some thread has open.
class CudaScope {
 public:
  explicit CudaScope(CUcontext context);
  CudaScope(const CudaScope&) = delete;
  CudaScope& operator=(const CudaScope&) = delete;
  ~CudaScope();

 private:
  const CudaApi& api_ = cuda();
  Unwatched unwatched_;  // These calls come under gpuheap's locks, and order nothing for a program.
  bool pushed_ = false;
  CUstreamCaptureMode other_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace gpuheap
