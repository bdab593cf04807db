// The kernels of the parts `kernel_speed` and `kernel_pressure`, and a launch between two events.

#include <gpuheap/device.cuh>

using u32 = unsigned int;
using u64 = unsigned long long;

struct Tally {
  u64 blocks;
  u64 nbytes;
  u64 nulls;
  u64 overlaps;  // Also blocks that are misaligned, or lost what was written to them.
  u64 floor_cursor;
};

struct Job {
  u64 memory;  // The arena's handle, or the floor's 8 GiB.
  u64* pointers;
  u64* shadow;  // A bit for every 16 bytes.
  Tally* tally;
  u64 first;
  u64 threads;
  u64 nbytes;   // Zero for mixed sizes.
  u64 percent;  // Of the threads, chosen at random, that take part.
};

namespace {

constexpr u64 kFloorBytes = u64{8} << 30;
constexpr u64 kShadowBits = u64{1} << 31;
constexpr int kChurnSteps = 8;

// The least that handing out distinct addresses can cost: one atomic addition a warp, and no free.
struct Floor {
  __device__ static void* malloc(const Job& job, u32 nbytes) {
    const u32 lane = threadIdx.x % 32;
    u32 end = nbytes;
    for (u32 step = 1; step < 32; step *= 2) {
      const u32 below = __shfl_up_sync(~0U, end, step);
      if (lane >= step) end += below;
    }
    const u64 start = lane == 31 ? atomicAdd(&job.tally->floor_cursor, u64{end}) : 0;
    const u64 offset = __shfl_sync(~0U, start, 31) + end - nbytes;
    return reinterpret_cast<void*>(job.memory + offset % kFloorBytes);
  }
  __device__ static void free(const Job&, void*) {}
};

struct Builtin {
  __device__ static void* malloc(const Job&, u32 nbytes) { return ::malloc(nbytes); }
  __device__ static void free(const Job&, void* block) { ::free(block); }
};

struct Ours {
  __device__ static void* malloc(const Job& job, u32 nbytes) {
    return gpuheap::Arena(job.memory).malloc(nbytes);
  }
  __device__ static void free(const Job& job, void* block) {
    gpuheap::Arena(job.memory).free(block);
  }
};

__device__ u32 scramble(u32 value) {
  value = (value ^ value >> 16) * 0x7FEB352DU;
  value = (value ^ value >> 15) * 0x846CA68BU;
  return value ^ value >> 16;
}

__device__ u32 thread_id(const Job& job) {
  return job.first + blockIdx.x * blockDim.x + threadIdx.x;
}

__device__ bool takes_part(const Job& job, u32 id) {
  return id < job.first + job.threads && (job.percent == 100 || scramble(~id) % 100 < job.percent);
}

__device__ u32 size_of(const Job& job, u32 id) {
  return job.nbytes != 0 ? job.nbytes : 16 + scramble(id) % 256 * 16;
}

// Flips the block's bits in the shadow, and returns whether any was set.
__device__ bool flip_shadow(const Job& job, u64 address, u32 nbytes) {
  bool was_set = false;
  for (u64 at = address / 16, end = at + nbytes / 16; at < end; at = at / 64 * 64 + 64) {
    const u64 mask = (end - at < 64 ? (u64{1} << (end - at)) - 1 : ~u64{0}) << at % 64;
    was_set |= (atomicXor(&job.shadow[at % kShadowBits / 64], mask) & mask) != 0;
  }
  return was_set;
}

template <class Allocator>
__device__ u32* allocate_and_write(const Job& job, u32 nbytes, u32 id) {
  auto* block = static_cast<u32*>(Allocator::malloc(job, nbytes));
  if (block == nullptr) {
    atomicAdd(&job.tally->nulls, 1);
  } else {
    asm volatile("st.u32 [%0], %1;" : : "l"(block), "r"(id) : "memory");
  }
  return block;
}

template <class Allocator>
__global__ void allocate(Job job) {
  const u32 id = thread_id(job);
  if (!takes_part(job, id)) return;
  job.pointers[id] =
      reinterpret_cast<u64>(allocate_and_write<Allocator>(job, size_of(job, id), id));
}

template <class Allocator>
__global__ void release(Job job) {
  const u32 id = thread_id(job);
  if (!takes_part(job, id)) return;
  Allocator::free(job, reinterpret_cast<void*>(job.pointers[id]));
}

template <class Allocator, bool kAudited>
__global__ void churn(Job job) {
  const u32 id = thread_id(job);
  for (int step = 0; step < kChurnSteps; ++step) {
    const u32 nbytes = size_of(job, id * kChurnSteps + step);
    u32* block = allocate_and_write<Allocator>(job, nbytes, id);
    if (kAudited && block != nullptr) {
      const auto address = reinterpret_cast<u64>(block);
      if (flip_shadow(job, address, nbytes)) atomicAdd(&job.tally->overlaps, 1);
      flip_shadow(job, address, nbytes);
    }
    Allocator::free(job, block);
  }
}

__global__ void forget(Job job) {
  if (takes_part(job, thread_id(job))) job.pointers[thread_id(job)] = 0;
}

__global__ void audit(Job job) {
  const u32 id = thread_id(job);
  const u64 address = takes_part(job, id) ? job.pointers[id] : 0;
  if (address != 0) {
    if (address % 16 != 0 || flip_shadow(job, address, size_of(job, id)) ||
        *reinterpret_cast<u32*>(address) != id) {
      atomicAdd(&job.tally->overlaps, 1);
    }
  }
  u32 nbytes = address != 0 ? size_of(job, id) : 0;
  for (u32 step = 16; step != 0; step /= 2) nbytes += __shfl_down_sync(~0U, nbytes, step);
  const u32 blocks = __popc(__ballot_sync(~0U, address != 0));
  if (threadIdx.x % 32 == 0) {
    atomicAdd(&job.tally->blocks, blocks);
    atomicAdd(&job.tally->nbytes, nbytes);
  }
}

template <class Allocator>
constexpr void (*kKernels[])(Job) = {allocate<Allocator>,
                                     release<Allocator>,
                                     churn<Allocator, false>,
                                     churn<Allocator, true>,
                                     forget,
                                     audit};

}  // namespace

extern "C" int set_builtin_heap(u64 nbytes) {
  return cudaDeviceSetLimit(cudaLimitMallocHeapSize, nbytes);
}

extern "C" int launch(int allocator, int kernel, const Job* job, float* milliseconds) {
  const auto function = (allocator == 0   ? kKernels<Ours>
                         : allocator == 1 ? kKernels<Floor>
                                          : kKernels<Builtin>)[kernel];
  cudaFuncAttributes loaded;  // Asking loads the kernel, which its first launch would otherwise do.
  cudaFuncGetAttributes(&loaded, function);
  cudaEvent_t start, end;
  cudaEventCreate(&start);
  cudaEventCreate(&end);
  cudaDeviceSynchronize();
  cudaEventRecord(start);
  function<<<(job->threads + 255) / 256, 256>>>(*job);
  cudaEventRecord(end);
  cudaEventSynchronize(end);
  cudaEventElapsedTime(milliseconds, start, end);
  cudaEventDestroy(start);
  cudaEventDestroy(end);
  return cudaGetLastError();
}
