#pragma once

// The checker's kernel and those of launches.py, as host functions that any module has.

#include <array>
#include <atomic>
#include <gpuheap/detail/sweep.cuh>
#include <thread>

#include "memory.hpp"

namespace simulated {

struct Shape {
  unsigned blocks, threads;
};

struct Kernel {
  const char* name;
  std::vector<std::pair<std::size_t, std::size_t>> parameters;  // The offset and size of each.
  std::function<void(const char* arguments, Shape)> run;
};

template <class Arguments>
auto unpacking(void (*kernel)(const Arguments&, Shape)) {
  return [=](const char* packed, Shape shape) {
    Arguments arguments;
    std::memcpy(&arguments, packed, sizeof arguments);
    kernel(arguments, shape);
  };
}

// Each thread does its own share, and the blocks run last to first, since a GPU promises no order.
inline void sweep(const gpuheap::sweep::Sweep& sweep, Shape shape) {
  using gpuheap::sweep::Found;
  touch(reinterpret_cast<CUdeviceptr>(sweep.log), sizeof *sweep.log);
  for (unsigned block = shape.blocks; block-- > 0;) {
    const gpuheap::sweep::Range tile = sweep.tile(block);
    touch(tile.begin, tile.end - tile.begin);
    Found all = Found::nothing();
    for (unsigned thread = 0; thread < shape.threads; ++thread) {
      const Found own = visit(tile, thread, shape.threads);
      all = {std::min(all.first, own.first), std::max(all.last, own.last)};
    }
    conclude(*sweep.log, tile, all);
  }
}

struct [[gnu::packed]] Bytes {
  CUdeviceptr pointer;
  long long at, count;
  int value;
};

inline void write_bytes(const Bytes& bytes, Shape) {
  std::memset(touch(bytes.pointer + bytes.at, bytes.count), bytes.value, bytes.count);
}

inline void read_bytes(const Bytes& bytes, Shape) { touch(bytes.pointer + bytes.at, bytes.count); }

struct Table {
  long long used;
  std::array<CUdeviceptr, 15> slots;
};

inline void mark_used(const Table& table, Shape) {
  for (long long i = 0; i < table.used; ++i) *touch(table.slots[i], 1) = 1;
}

inline void read_used(const Table& table, Shape) {
  for (long long i = 0; i < table.used; ++i) touch(table.slots[i], 1);
}

struct Lists {
  std::array<CUdeviceptr, 64> targets, sources;
  std::array<char, 2120> sizes_and_chunks;
};

inline void read_first_pair(const Lists& lists, Shape) {
  if (std::getenv("SIMULATED_SLOW_LISTS") != nullptr) usleep(10'000);
  touch(lists.targets[0], 1);
  touch(lists.sources[0], 1);
}

inline void poll_flag(const CUdeviceptr& address, Shape) {
  const std::atomic_ref flag(*reinterpret_cast<int*>(touch(address, sizeof(int))));
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (flag.load() == 0) {
    if (std::chrono::steady_clock::now() > deadline) throw CUDA_ERROR_LAUNCH_FAILED;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

inline void give_up(const char*, Shape) { throw CUDA_ERROR_LAUNCH_FAILED; }

inline const auto& kernels = *new std::vector<Kernel>{
    {"gpuheap_sweep", {{0, sizeof(gpuheap::sweep::Sweep)}}, unpacking(sweep)},
    {"write_bytes", {{0, 8}, {8, 8}, {16, 8}, {24, 4}}, unpacking(write_bytes)},
    {"read_bytes", {{0, 8}, {8, 8}, {16, 8}, {24, 4}}, unpacking(read_bytes)},
    {"_ZN6tables9mark_usedENS_5TableE", {{0, sizeof(Table)}}, unpacking(mark_used)},
    {"gemm_of_table", {{0, sizeof(Table)}}, unpacking(read_used)},
    {"cupy_sum__bytes", {{0, 8}, {8, 8}, {16, 8}, {24, 4}}, unpacking(read_bytes)},
    {"at6native25multi_tensor_apply_kernel18TensorListMetadataILi2E",
     {{0, sizeof(Lists)}},
     unpacking(read_first_pair)},
    {"poll_flag", {{0, 8}}, unpacking(poll_flag)},
    {"give_up", {}, give_up},
    {"idle", {}, [](const char*, Shape) {}},
};

// A handle is its kernel's address plus one of these. The calls for one kind refuse the other.
enum HandleKind { kFunction, kKernel };

template <class Handle>
void find_kernel(Handle* handle, std::string_view name, HandleKind kind) {
  const auto found = std::ranges::find(kernels, name, &Kernel::name);
  require(found != kernels.end(), CUDA_ERROR_NOT_FOUND);
  *handle = reinterpret_cast<Handle>(reinterpret_cast<std::uintptr_t>(&*found) + kind);
}

inline HandleKind kind_of(void* handle) {
  return static_cast<HandleKind>(reinterpret_cast<std::uintptr_t>(handle) % 2);
}

inline const Kernel& kernel_of(void* handle, HandleKind kind) {
  require(handle != nullptr && kind_of(handle) == kind, CUDA_ERROR_INVALID_HANDLE);
  return *reinterpret_cast<const Kernel*>(static_cast<char*>(handle) - kind);
}

template <class Parameters>
void describe_parameter(const Kernel& kernel, const Parameters& p) {
  require(p.paramIndex < kernel.parameters.size());
  std::tie(*p.paramOffset, *p.paramSize) = kernel.parameters[p.paramIndex];
}

inline void answer(const cuModuleLoadData_params&) { require_context(); }
inline void answer(const cuLibraryLoadData_params&) {}
inline void answer(const cuModuleGetFunction_params& p) { find_kernel(p.hfunc, p.name, kFunction); }
inline void answer(const cuLibraryGetKernel_params& p) { find_kernel(p.pKernel, p.name, kKernel); }
inline void answer(const cuFuncGetName_params& p) { *p.name = kernel_of(p.hfunc, kFunction).name; }
inline void answer(const cuKernelGetName_params& p) { *p.name = kernel_of(p.hfunc, kKernel).name; }

inline void answer(const cuKernelGetFunction_params& p) {
  find_kernel(p.pFunc, kernel_of(p.kernel, kKernel).name, kFunction);
}

inline void answer(const cuFuncGetParamInfo_params& p) {
  describe_parameter(kernel_of(p.func, kFunction), p);
}

inline void answer(const cuKernelGetParamInfo_params& p) {
  describe_parameter(kernel_of(p.kernel, kKernel), p);
}

inline void launch(CUfunction handle, Shape shape, CUstream stream, void** arguments,
                   void** extra) {
  const Kernel& kernel = kernel_of(handle, kind_of(handle));
  if (kind_of(handle) == kFunction) require_context();
  require(shape.blocks > 0 && (arguments == nullptr) != (extra == nullptr));
  require_room_to_launch();
  std::string packed;
  for (const auto& [offset, size] : kernel.parameters) {
    packed.resize(offset + size);
    if (arguments != nullptr) std::memcpy(&packed[offset], *arguments++, size);
  }
  for (; extra != nullptr && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER) continue;
    std::memcpy(packed.data(), extra[1], packed.size());
  }
  enqueue(stream_of(stream), [&kernel, packed, shape] { kernel.run(packed.data(), shape); });
}

inline void answer(const cuLaunchKernel_params& p) {
  launch(p.f, {p.gridDimX, p.blockDimX}, p.hStream, p.kernelParams, p.extra);
}

inline void answer(const cuLaunchCooperativeKernel_params& p) {
  launch(p.f, {p.gridDimX, p.blockDimX}, p.hStream, p.kernelParams, nullptr);
}

inline void answer(const cuLaunchKernelEx_params& p) {
  launch(p.f, {p.config->gridDimX, p.config->blockDimX}, p.config->hStream, p.kernelParams,
         p.extra);
}

}  // namespace simulated
