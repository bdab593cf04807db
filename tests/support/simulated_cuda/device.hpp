#pragma once

// The devices and their contexts. Each call of the driver is an `answer` to CUPTI's own struct of
// its parameters. That runs under `mutex`, and fails by throwing its CUresult.
//
// SIMULATED_DEVICES is the number of devices, and the first SIMULATED_PEERS of them can reach each
// other's memory. Both are 1 by default. All devices share one supply of memory and one fault.

#include <cupti.h>
#include <dlfcn.h>

#include <array>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace simulated {

// Never destroyed, since streams and Python's exit may outlast static objects.
template <class Value>
Value& lasting() {
  return *new Value{};
}

inline auto& mutex = lasting<std::mutex>();
inline auto& progress = lasting<std::condition_variable_any>();
inline CUresult fault = CUDA_SUCCESS;
inline bool initialised = false;

inline constexpr std::size_t kTotalBytes = std::size_t{8} << 30;
inline constexpr int kMostContexts = 16;
inline thread_local CUcontext contexts[kMostContexts];
inline thread_local int top_context = 0;

// A green context is a share of the primary one. Any other stands apart.
struct Context {
  bool green = false;
  int device = 0;
  int retained = 0;
  int generation = 0;  // Its events die when it is reset or destroyed.
};
inline auto& primaries = lasting<std::array<Context, 8>>();
inline Context& primary = primaries[0];

inline int count_in(const char* variable) {
  const char* count = std::getenv(variable);
  return count != nullptr ? std::stoi(count) : 1;
}

inline Context* context_of(CUcontext handle) { return reinterpret_cast<Context*>(handle); }
inline Context* current_context() { return context_of(contexts[top_context]); }
inline bool covers(const Context* context, const Context* other) {
  return other == context || (context == &primary && other->green);
}

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw otherwise;
}

inline void require_no_fault() { require(fault == CUDA_SUCCESS, fault); }

inline void require_context() {
  require(contexts[top_context] != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  require_no_fault();
}

template <class Parameters>
void answer(const Parameters&) {
  throw CUDA_ERROR_NOT_SUPPORTED;
}

inline void answer(const cuInit_params&) {
  const char* injected = std::getenv("CUDA_INJECTION64_PATH");
  if (std::exchange(initialised, true) || injected == nullptr) return;
  reinterpret_cast<int (*)()>(dlsym(dlopen(injected, RTLD_NOW), "InitializeInjection"))();
}
inline void answer(const cuDriverGetVersion_params& p) { *p.driverVersion = CUDA_VERSION; }
inline void answer(const cuDeviceGet_params& p) { *p.device = p.ordinal; }
inline void answer(const cuDeviceGetName_params& p) { std::strncpy(p.name, "Simulator", p.len); }
inline void answer(const cuDeviceTotalMem_v2_params& p) { *p.bytes = kTotalBytes; }

inline void answer(const cuDeviceGetCount_params& p) {
  require(initialised, CUDA_ERROR_NOT_INITIALIZED);
  *p.count = count_in("SIMULATED_DEVICES");
}

inline void answer(const cuDeviceCanAccessPeer_params& p) {
  const int peers = count_in("SIMULATED_PEERS");
  *p.canAccessPeer = p.dev != p.peerDev && p.dev < peers && p.peerDev < peers;
}

inline void answer(const cuDeviceGetAttribute_params& p) {
  *p.pi = p.attrib == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
  if (p.attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *p.pi = 9;
}

inline void answer(const cuDevicePrimaryCtxRetain_params& p) {
  Context& context = primaries.at(p.dev);
  context.device = p.dev;
  ++context.retained;
  *p.pctx = reinterpret_cast<CUcontext>(&context);
}

inline void answer(const cuDevicePrimaryCtxGetState_params& p) {
  *p.flags = 0;
  *p.active = primaries.at(p.dev).retained > 0;
}

inline void answer(const cuCtxGetCurrent_params& p) { *p.pctx = contexts[top_context]; }
inline void answer(const cuCtxSetCurrent_params& p) { contexts[top_context] = p.ctx; }

inline void answer(const cuCtxPushCurrent_v2_params& p) {
  require(top_context + 1 < kMostContexts);
  contexts[++top_context] = p.ctx;
}

inline void answer(const cuCtxPopCurrent_v2_params& p) {
  require(top_context > 0, CUDA_ERROR_INVALID_CONTEXT);
  *p.pctx = contexts[top_context--];
}

inline void answer(const cuCtxGetDevice_params& p) {
  require_context();
  *p.device = current_context()->device;
}

inline void answer(const cuGetErrorName_params& p) {
  require(p.error == CUDA_ERROR_ILLEGAL_ADDRESS);
  *p.pStr = "CUDA_ERROR_ILLEGAL_ADDRESS";
}

// NVRTC asks for the driver's cache, and does without it.
inline void answer(const cuGetExportTable_params&) { throw CUDA_ERROR_NOT_SUPPORTED; }

// For cuda-bindings, which names each call without its version.
inline void answer(const cuGetProcAddress_v2_params& p) {
  Dl_info library{};  // By its name it could be the shim.
  dladdr(&initialised, &library);
  static void* const self = dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  *p.pfn = dlsym(self, (p.symbol + std::string("_v2")).c_str());
  if (*p.pfn == nullptr) *p.pfn = dlsym(self, p.symbol);
}

}  // namespace simulated

// From now on, every call that needs the device fails with this error, as after a kernel's fault.
extern "C" void simulatedFail(CUresult error) {
  const std::lock_guard guard(simulated::mutex);
  simulated::fault = error;
  simulated::progress.notify_all();
}

extern "C" CUcontext simulatedCreateContext(bool green) {
  return reinterpret_cast<CUcontext>(new simulated::Context{green});
}
