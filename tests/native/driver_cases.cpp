// Programs over the driver's own calls, for a GPU and for the simulated driver. The first argument
// names one. Each prints what it sees, which must be the same with gpuheap and without.

#include <cuda.h>
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <vector>

#define SHOW(value) std::printf("%s = %lld\n", #value, static_cast<long long>(value))
#define MUST(call)                                               \
  if (const CUresult failure = (call)) {                         \
    std::fprintf(stderr, "%s failed with %d\n", #call, failure); \
    std::exit(1);                                                \
  }

constexpr size_t MiB = 1 << 20;
std::vector<char*> words;

CUcontext use_primary() {
  CUcontext context = nullptr;
  MUST(cuInit(0));
  MUST(cuDevicePrimaryCtxRetain(&context, 0));
  MUST(cuCtxSetCurrent(context));
  return context;
}

CUdeviceptr filled(size_t nbytes, unsigned char value) {
  CUdeviceptr block = 0;
  MUST(cuMemAlloc(&block, nbytes));
  MUST(cuMemsetD8(block, value, nbytes));
  MUST(cuCtxSynchronize());
  return block;
}

bool holds(CUdeviceptr block, size_t nbytes, unsigned char value) {
  std::vector<unsigned char> bytes(nbytes);
  MUST(cuMemcpyDtoH(bytes.data(), block, nbytes));
  return std::all_of(bytes.begin(), bytes.end(), [&](auto byte) { return byte == value; });
}

CUstream new_stream() {
  CUstream stream = nullptr;
  MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

size_t free_bytes() {
  size_t free = 0, total = 0;
  MUST(cuMemGetInfo(&free, &total));
  return free;
}

// Holds a stream until it is opened.
struct Latch {
  explicit Latch(CUstream stream) {
    const auto hold = [](void* self) {
      auto& latch = *static_cast<Latch*>(self);
      for (int tries = 0; !latch.open && tries < 20000; ++tries) usleep(1000);
      latch.passed = latch.open.load();
    };
    MUST(cuLaunchHostFunc(stream, hold, this));
  }
  std::atomic<bool> open{false}, passed{false};
};

void sizes_and_errors() {
  CUdeviceptr block = 0;
  SHOW(cuMemAlloc(&block, 1) != CUDA_SUCCESS);
  use_primary();
  for (const size_t size : {size_t{1}, size_t{300}, size_t{300}, size_t{5000}, 3 * MiB + 1}) {
    block = filled(size, 7);
    SHOW(block % 512);
    SHOW(holds(block, size, 7));
  }
  SHOW(cuMemFree(block + 512));
  SHOW(cuMemFree(block));
  SHOW(cuMemFree(block));
  size_t pitch = 0;
  SHOW(cuMemAllocPitch(&block, &pitch, 1000, 30, 4));
  SHOW(pitch);
  SHOW(cuMemFree(block));
}

void ranges() {
  use_primary();
  const CUdeviceptr first = filled(1000, 1), second = filled(5 * MiB, 2);
  for (const CUdeviceptr block : {first, second}) {
    CUdeviceptr base = 0;
    size_t size = 0;
    SHOW(cuMemGetAddressRange(&base, &size, block + 700));
    SHOW(base - block);
    SHOW(size);
  }
  MUST(cuMemFree(second));
  SHOW(cuMemGetAddressRange(nullptr, nullptr, second) != CUDA_SUCCESS);
}

void buffer_that_is_never_cleared() {
  use_primary();
  for (const size_t size : {size_t{4096}, 8 * MiB, 3 * MiB}) {
    MUST(cuMemFree(filled(size, 7)));
    for (int round = 0; round < 3; ++round) {
      CUdeviceptr block = 0;
      MUST(cuMemAlloc(&block, size));
      SHOW(holds(block, size, 0));
      MUST(cuMemsetD32Async(block, 5, size / 4, nullptr));
      MUST(cuMemFree(block));
    }
  }
}

void calls_that_run_past_the_end() {
  use_primary();
  for (const size_t size : {size_t{1000}, size_t{3000000}}) {
    const CUdeviceptr block = filled(size, 1), next = filled(size, 2);
    std::vector<char> host(2 * size);
    SHOW(cuMemsetD8(block + 1, 0, size));
    SHOW(cuMemsetD32(block, 0, size / 2));
    SHOW(cuMemcpyHtoD(block, host.data(), 2 * size));
    SHOW(cuMemcpyDtoH(host.data(), block, size + 1));
    SHOW(cuMemcpyDtoH(host.data(), block + 1, size - 1));
    SHOW(holds(block, size, 1) && holds(next, size, 2));
  }
}

void free_waits_for_other_streams() {
  use_primary();
  const CUdeviceptr block = filled(4 * MiB, 1);
  Latch latch(new_stream());
  std::thread opener([&] { latch.open = true; });
  MUST(cuMemFree(block));
  SHOW(latch.passed);
  opener.join();
}

void stream_order() {
  use_primary();
  const CUstream busy = new_stream(), other = new_stream();
  CUdeviceptr first = 0, second = 0;
  MUST(cuMemAllocAsync(&first, 8 * MiB, other));
  MUST(cuStreamSynchronize(other));
  Latch latch(busy);
  MUST(cuMemsetD8Async(first, 1, 8 * MiB, busy));
  MUST(cuMemFreeAsync(first, busy));
  MUST(cuMemAllocAsync(&second, 8 * MiB, other));
  MUST(cuMemsetD8Async(second, 2, 8 * MiB, other));
  latch.open = true;
  MUST(cuCtxSynchronize());
  SHOW(latch.passed);
  SHOW(holds(second, 8 * MiB, 2));
  CUmemoryPool pool = nullptr;
  cuuint64_t used = 0;
  MUST(cuDeviceGetDefaultMemPool(&pool, 0));
  MUST(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used));
  SHOW(used);
  SHOW(cuMemFreeAsync(second, other));
}

void frees_on_a_stream_that_is_behind() {
  use_primary();
  const CUstream maker = new_stream(), user = new_stream();
  Latch latch(user);
  for (int step = 0; step < 40; ++step) {
    CUdeviceptr block = 0;
    MUST(cuMemAllocAsync(&block, 32 * MiB, maker));
    MUST(cuMemFreeAsync(block, user));
  }
  latch.open = true;
  SHOW(cuCtxSynchronize());
}

void reuse_beside_a_stream_that_waits() {
  use_primary();
  const CUstream first = new_stream(), second = new_stream();
  Latch latch(new_stream());
  for (const CUstream stream : {first, second}) {
    CUdeviceptr block = 0;
    MUST(cuMemAllocAsync(&block, 64 * MiB, stream));
    MUST(cuMemFreeAsync(block, stream));
    MUST(cuStreamSynchronize(stream));
  }
  latch.open = true;
  MUST(cuCtxSynchronize());
  SHOW(latch.passed);
}

void capture_beside_allocations() {
  use_primary();
  const CUdeviceptr result = filled(MiB, 0);
  const CUstream captured = new_stream(), other = new_stream();
  CUdeviceptr block = 0;
  MUST(cuMemAllocAsync(&block, 8 * MiB, other));
  MUST(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_RELAXED));
  MUST(cuMemsetD8Async(result, 9, MiB, captured));
  MUST(cuMemFreeAsync(block, other));
  SHOW(cuMemAllocAsync(&block, 16 * MiB, new_stream()));
  SHOW(cuMemAlloc(&block, 32 * MiB));
  CUgraph graph = nullptr;
  CUgraphExec runnable = nullptr;
  MUST(cuStreamEndCapture(captured, &graph));
  MUST(cuGraphInstantiate(&runnable, graph, 0));
  MUST(cuGraphLaunch(runnable, captured));
  SHOW(cuMemFree(block));
  SHOW(holds(result, MiB, 9));
}

void calls_in_captures() {
  use_primary();
  for (const auto mode : {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED}) {
    for (const bool frees : {false, true}) {
      CUdeviceptr block = filled(4 * MiB, 1);
      const CUstream stream = new_stream();
      CUgraph graph = nullptr;
      MUST(cuStreamBeginCapture(stream, mode));
      SHOW(frees ? cuMemFree(block) : cuMemAlloc(&block, MiB));
      SHOW(cuStreamEndCapture(stream, &graph));
    }
  }
}

// Each round leaves a block behind, and uses a stream, so that the heap has events to lose.
void use_and_abandon() {
  const CUstream stream = new_stream();
  CUdeviceptr block = 0;
  MUST(cuMemAllocAsync(&block, 4 * MiB, stream));
  MUST(cuMemFreeAsync(block, stream));
  SHOW(holds(filled(40 * MiB, 3), 40 * MiB, 3));
}

bool primary_is_active() {
  unsigned flags = 0;
  int active = 0;
  MUST(cuDevicePrimaryCtxGetState(0, &flags, &active));
  return active != 0;
}

void reset() {
  for (int round = 0; round < 3; ++round) {
    use_primary();
    use_and_abandon();
    SHOW(cuDevicePrimaryCtxReset(0));
    SHOW(primary_is_active());
  }
}

void last_release() {
  for (int round = 0; round < 3; ++round) {
    use_primary();
    use_primary();
    const CUdeviceptr block = filled(MiB, 5);
    SHOW(cuDevicePrimaryCtxRelease(0));
    SHOW(holds(block, MiB, 5));
    use_and_abandon();
    SHOW(cuDevicePrimaryCtxRelease(0));
    SHOW(primary_is_active());
  }
}

void own_context() {
  MUST(cuInit(0));
  for (int round = 0; round < 3; ++round) {
    CUcontext context = nullptr;
    MUST(cuCtxCreate(&context, nullptr, 0, 0));
    use_and_abandon();
    SHOW(primary_is_active());
    SHOW(cuCtxDestroy(context));
  }
}

void detached_context() {
  MUST(cuInit(0));
  const auto detach = reinterpret_cast<CUresult (*)(CUcontext)>(dlsym(RTLD_DEFAULT, "cuCtxDetach"));
  for (int round = 0; round < 3; ++round) {
    CUcontext context = nullptr;
    MUST(cuCtxCreate(&context, nullptr, 0, 0));
    use_and_abandon();
    SHOW(detach(context));
  }
}

void second_context() {
  use_primary();
  const CUdeviceptr kept = filled(MiB, 4);
  own_context();
  SHOW(holds(kept, MiB, 4));
}

void threads() {
  const CUcontext context = use_primary();
  std::atomic<int> wrong{0};
  std::vector<std::thread> all;
  for (unsigned char value = 1; value <= 4; ++value) {
    all.emplace_back([&, value] {
      MUST(cuCtxSetCurrent(context));
      for (size_t size = 100; size < 4 * MiB; size += size / 2) {
        const CUdeviceptr block = filled(size, value);
        wrong += !holds(block, size, value);
        MUST(cuMemFree(block));
      }
    });
  }
  for (std::thread& each : all) each.join();
  SHOW(wrong);
}

int run_receiver(const CUipcMemHandle& handle, bool keeps_environment) {
  std::string hex;
  for (const unsigned char byte : handle.reserved)
    hex += {char('a' + byte / 16), char('a' + byte % 16)};
  std::string name = "receive",
              search_path = std::string("LD_LIBRARY_PATH=") + (words[2] ? words[2] : "");
  char* arguments[] = {words[0], name.data(), hex.data(), nullptr};
  char* bare[] = {search_path.data(), nullptr};
  pid_t child = 0;
  int status = 0;
  std::fflush(stdout);
  posix_spawn(&child, words[0], nullptr, nullptr, arguments, keeps_environment ? environ : bare);
  waitpid(child, &status, 0);
  return status;
}

void receive() {
  use_primary();
  CUipcMemHandle handle{};
  for (int i = 0; i < 64; ++i)
    handle.reserved[i] = (words[2][2 * i] - 'a') * 16 + words[2][2 * i + 1] - 'a';
  CUdeviceptr block = 0, again = 0;
  const CUresult opened = cuIpcOpenMemHandle(&block, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  SHOW(opened == CUDA_SUCCESS);
  if (opened != CUDA_SUCCESS) return;
  MUST(cuIpcOpenMemHandle(&again, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
  SHOW(again == block);
  MUST(cuIpcCloseMemHandle(again));
  SHOW(holds(block, 3000, 2));
  MUST(cuMemsetD8(block, 8, 3000));
  SHOW(cuIpcCloseMemHandle(block));
}

// The block lies between two others. With a third argument the receiver has only that search path.
void send() {
  use_primary();
  for (const size_t size : {size_t{3000}, 5 * MiB + 3000}) {
    const CUdeviceptr before = filled(size, 1), block = filled(size, 2), after = filled(size, 3);
    CUipcMemHandle handle{};
    MUST(cuIpcGetMemHandle(&handle, block));
    SHOW(run_receiver(handle, words[2] == nullptr));
    SHOW(holds(before, size, 1) && holds(after, size, 3));
    SHOW(holds(block, 3000, 8));
  }
}

// The rest say something of gpuheap alone, or need a GPU.

void fill_what_is_free() {
  use_primary();
  size_t free = 0, total = 0;
  const CUdeviceptr kept = filled(16 * MiB, 1);
  MUST(cuMemFree(filled(32 * MiB, 1)));
  MUST(cuMemGetInfo(&free, &total));
  SHOW(total / MiB);
  SHOW(free / MiB);
  CUdeviceptr block = 0;
  SHOW(cuMemAlloc(&block, free));
  SHOW(cuMemAlloc(&block, 2 * MiB));
  SHOW(holds(kept, 16 * MiB, 1));
}

void mapped_by_hand() {
  use_primary();
  CUmemAllocationProp kind{};
  kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  CUmemGenericAllocationHandle handle = 0;
  CUdeviceptr range = 0;
  MUST(cuMemFree(filled(48 * MiB, 1)));
  MUST(cuMemCreate(&handle, 40 * MiB, &kind, 0));
  MUST(cuMemAddressReserve(&range, 40 * MiB, 0, 0, 0));
  MUST(cuMemMap(range, 40 * MiB, 0, handle, 0));
  MUST(cuMemRelease(handle));
  SHOW(free_bytes() / MiB);
  SHOW(cuMemCreate(&handle, 40 * MiB, &kind, 0));
  MUST(cuMemUnmap(range, 40 * MiB));
  SHOW(free_bytes() / MiB);
}

// The link beside the shim leads to the driver, whose figure is what other processes could have.
void gives_memory_back() {
  use_primary();
  const auto real = reinterpret_cast<decltype(&cuMemGetInfo)>(
      dlsym(dlopen("libcuda-driver.so", RTLD_NOW | RTLD_NOLOAD), "cuMemGetInfo_v2"));
  const auto kept = [&, before = free_bytes()] {
    size_t free = 0, total = 0;
    MUST(real(&free, &total));
    return before > free + 128 * MiB;
  };
  CUdeviceptr block = 0;
  MUST(cuMemAlloc(&block, free_bytes() / 2));
  MUST(cuMemFree(block));
  SHOW(kept());
  MUST(cuMemAlloc(&block, 256 * MiB));
  MUST(cuMemFree(block));
  for (int tries = 0; kept() && tries < 20000; ++tries) usleep(1000);
  SHOW(kept());
}

void attributes() {
  const CUcontext context = use_primary();
  CUdeviceptr pooled = 0;
  MUST(cuMemAllocAsync(&pooled, 5000, nullptr));
  for (const CUdeviceptr block : {filled(1000, 1), filled(5 * MiB + 8, 1), pooled}) {
    const auto ask = [&](CUpointer_attribute attribute) {
      unsigned long long one = 0, of_many = 0;
      void* place = &of_many;
      const CUresult result = cuPointerGetAttribute(&one, attribute, block + 8);
      cuPointerGetAttributes(1, &attribute, &place, block + 8);
      return result != CUDA_SUCCESS ? -1LL * result : one == of_many ? one : -1LL;
    };
    SHOW(ask(CU_POINTER_ATTRIBUTE_CONTEXT) == reinterpret_cast<size_t>(context));
    SHOW(ask(CU_POINTER_ATTRIBUTE_MEMORY_TYPE));
    SHOW(ask(CU_POINTER_ATTRIBUTE_DEVICE_POINTER) - block);
    SHOW(ask(CU_POINTER_ATTRIBUTE_IS_MANAGED));
    SHOW(ask(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE));
    SHOW(ask(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) - block);
    SHOW(ask(CU_POINTER_ATTRIBUTE_RANGE_SIZE));
    SHOW(ask(CU_POINTER_ATTRIBUTE_MAPPED));
    SHOW(ask(CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES));
    SHOW(ask(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) != 0);
    const unsigned yes = 1;
    if (block == pooled) continue;
    SHOW(cuPointerSetAttribute(&yes, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block));
    SHOW(ask(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS));
    CUmemGenericAllocationHandle handle = 0;
    SHOW(cuMemRetainAllocationHandle(&handle, reinterpret_cast<void*>(block)));
    MUST(cuMemFree(block));
    SHOW(ask(CU_POINTER_ATTRIBUTE_MEMORY_TYPE));
  }
  CUdeviceptr block = 0;
  SHOW(cuMemAlloc(&block, 0));
  SHOW(cuMemAlloc(nullptr, 8));
  SHOW(cuMemAlloc(&block, size_t{1} << 50));
  SHOW(cuMemFree(0));
  SHOW(cuMemAllocAsync(&block, 0, nullptr));
  SHOW(cuMemFreeAsync(0, nullptr));
  SHOW(cuMemFreeAsync(filled(MiB, 1), nullptr));
  SHOW(cuMemFree(pooled));
}

// Prints each version of the named calls that the driver hands out in place of a hook.
void missed_hooks() {
  MUST(cuInit(0));
  for (size_t at = 2; words[at] != nullptr; ++at) {
    for (const int version : {11020, 11080, 12000, 12030, 12080, 13000}) {
      for (const cuuint64_t per_thread : {1, 2}) {
        void* function = nullptr;
        Dl_info found{};
        cuGetProcAddress(words[at], &function, version, per_thread, nullptr);
        if (function == nullptr || !dladdr(function, &found)) continue;
        if (std::strstr(found.dli_fname, "libgpuheap") == nullptr) {
          std::printf("%s at %d: %s\n", words[at], version, found.dli_sname);
        }
      }
    }
  }
}

int main(int count, char** arguments) {
#define CASE(name) \
  {                \
    #name, name    \
  }
  const std::map<std::string, void (*)()> cases{CASE(sizes_and_errors),
                                                CASE(ranges),
                                                CASE(free_waits_for_other_streams),
                                                CASE(stream_order),
                                                CASE(buffer_that_is_never_cleared),
                                                CASE(calls_that_run_past_the_end),
                                                CASE(reuse_beside_a_stream_that_waits),
                                                CASE(detached_context),
                                                CASE(frees_on_a_stream_that_is_behind),
                                                CASE(capture_beside_allocations),
                                                CASE(calls_in_captures),
                                                CASE(reset),
                                                CASE(last_release),
                                                CASE(own_context),
                                                CASE(second_context),
                                                CASE(threads),
                                                CASE(send),
                                                CASE(receive),
                                                CASE(fill_what_is_free),
                                                CASE(mapped_by_hand),
                                                CASE(gives_memory_back),
                                                CASE(attributes),
                                                CASE(missed_hooks)};
  words.assign(arguments, arguments + count + 1);
  cases.at(words[1])();
}
