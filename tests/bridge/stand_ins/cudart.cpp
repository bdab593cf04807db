// The calls of CUDA's runtime that libc10_cuda.so, the bridge and the tests make, each passed on to
// the driver. NVIDIA's own runtime cannot start on the simulated driver, since it needs tables that
// are not documented. A call that is missing here ends the test with the loader's error.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <utility>

// The header of CUDA 13 has only a later form of this call.
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t*,
                                              CUgraph*, const CUgraphNode**, size_t*);

namespace {

thread_local cudaError_t last_error = cudaSuccess;

// The driver and the runtime give the same number to each error that they share.
cudaError_t finish(CUresult result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess) last_error = error;
  return error;
}

// The runtime makes the primary context current in a thread that has none.
template <class... Parameters, class... Arguments>
cudaError_t call(CUresult (*function)(Parameters...), Arguments... arguments) {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  if (context == nullptr) {
    cuInit(0);
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxSetCurrent(context);
  }
  return finish(function((Parameters)arguments...));  // Their enums and pointers differ in name.
}

}  // namespace

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorOfTheSimulatedDriver"; }
const char* cudaGetErrorString(cudaError_t) { return "an error of the simulated driver"; }
cudaError_t cudaDriverGetVersion(int* version) { return call(cuDriverGetVersion, version); }

// PyTorch asks for many calls of the driver at once, and insists on some that it never makes here.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  const auto unsupported = +[] { return CUDA_ERROR_NOT_SUPPORTED; };
  const cudaError_t error = call(cuGetProcAddress, name, function, version, flags, status);
  if (*function == nullptr) *function = reinterpret_cast<void*>(unsupported);
  *status = cudaDriverEntryPointSuccess;
  return error;
}

cudaError_t cudaGetDeviceCount(int* count) { return call(cuDeviceGetCount, count); }
cudaError_t cudaGetDevice(int* device) { return call(cuCtxGetDevice, device); }
cudaError_t cudaDeviceSynchronize() { return call(cuCtxSynchronize); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  CUcontext context = nullptr;
  const cudaError_t error = call(cuDevicePrimaryCtxRetain, &context, device);
  return error != cudaSuccess ? error : call(cuCtxSetCurrent, context);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  return call(cuDeviceTotalMem, &properties->totalGlobalMem, device);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = *greatest = 0;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return call(cuMemGetInfo, free, total); }
cudaError_t cudaFree(void* ptr) { return ptr == nullptr ? cudaSuccess : call(cuMemFree, ptr); }

// The simulated cuMemAlloc never runs out.
cudaError_t cudaMalloc(void** ptr, size_t size) {
  size_t free = 0;
  size_t total = 0;
  cudaMemGetInfo(&free, &total);
  return size > free ? finish(CUDA_ERROR_OUT_OF_MEMORY) : call(cuMemAlloc, ptr, size);
}

cudaError_t cudaMemsetAsync(void* ptr, int value, size_t count, cudaStream_t stream) {
  return call(cuMemsetD8Async, ptr, value, count, stream);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t count, cudaMemcpyKind,
                            cudaStream_t stream) {
  return call(cuMemcpyAsync, to, from, count, stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return call(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return call(cuStreamSynchronize, stream); }

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return call(cuLaunchHostFunc, stream, function, data);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call(cuEventCreate, event, flags);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call(cuEventRecord, event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return call(cuEventQuery, event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return call(cuEventSynchronize, event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return call(cuEventDestroy, event); }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return call(cuThreadExchangeStreamCaptureMode, mode);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return call(cuStreamIsCapturing, stream, status);
}

// PyTorch asks for a capture's dependencies only under an option that the tests do not set.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*dependencies*/,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     size_t* /*count*/) {
  return call(cuStreamGetCaptureInfo_v2, stream, status, id, graph, nullptr, nullptr);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return call(cuStreamBeginCapture, stream, mode);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return call(cuStreamEndCapture, stream, graph);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return call(cuGraphInstantiateWithFlags, executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call(cuGraphLaunch, executable, stream);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return call(cuGraphDestroy, graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return call(cuGraphExecDestroy, graph); }
