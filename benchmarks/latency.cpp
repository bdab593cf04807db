// Times allocations and frees from C++. latency.py compiles it and loads it beside PyTorch.

#include <c10/cuda/CUDACachingAllocator.h>

#include <chrono>
#include <span>
#include <string_view>
#include <vector>

#include "gpuheap/detail/adapter.h"

namespace {

// A size of 0 frees the block.
struct Step {
  uint64_t block;
  uint64_t nbytes;
};

template <class Allocate, class Free>
double nanoseconds_a_pair(std::span<const Step> steps, int repeats, Allocate allocate, Free free) {
  std::vector<void*> blocks(steps.size());
  const auto start = std::chrono::steady_clock::now();
  for (int repeat = 0; repeat < repeats; ++repeat) {
    for (const Step& step : steps) {
      if (step.nbytes == 0) {
        free(blocks[step.block]);
      } else {
        blocks[step.block] = allocate(step.nbytes);
        TORCH_CHECK(blocks[step.block] != nullptr, "An allocation failed.");
      }
    }
  }
  const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
  return 2 * taken.count() / repeats / static_cast<double>(steps.size());
}

double time_gpuheap(std::span<const Step> steps, int repeats, cudaStream_t stream, bool pooled) {
  gpuheapHeap* heap = nullptr;
  TORCH_CHECK(gpuheapAdapterOpen(0, &heap) == 0, gpuheapAdapterError());
  const gpuheapAdapterStream named{stream, 0, pooled ? 1 : 0};
  const auto allocate = [&](size_t nbytes) {
    const gpuheapAdapterRequest request{nbytes, 512, SIZE_MAX, named, GPUHEAP_PRESSURE};
    void* ptr = nullptr;
    gpuheapAdapterAllocate(heap, &request, &ptr);
    return ptr;
  };
  return nanoseconds_a_pair(steps, repeats, allocate,
                            [&](void* ptr) { gpuheapAdapterFree(heap, ptr); });
}

double time_pytorch(std::span<const Step> steps, int repeats, cudaStream_t stream) {
  auto& allocator = *c10::cuda::CUDACachingAllocator::get();
  return nanoseconds_a_pair(
      steps, repeats,
      [&](size_t nbytes) { return allocator.raw_alloc_with_stream(nbytes, stream); },
      [&](void* ptr) { allocator.raw_delete(ptr); });
}

double time_malloc_async(std::span<const Step> steps, int repeats, cudaStream_t stream) {
  cudaMemPool_t pool = nullptr;
  uint64_t keep_everything = UINT64_MAX;
  C10_CUDA_CHECK(cudaDeviceGetDefaultMemPool(&pool, 0));
  C10_CUDA_CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_everything));
  const auto allocate = [&](size_t nbytes) {
    void* ptr = nullptr;
    cudaMallocAsync(&ptr, nbytes, stream);
    return ptr;
  };
  return nanoseconds_a_pair(steps, repeats, allocate,
                            [&](void* ptr) { cudaFreeAsync(ptr, stream); });
}

}  // namespace

extern "C" [[gnu::visibility("default")]] double time_steps(const char* allocator,
                                                            const Step* steps, size_t count,
                                                            int repeats, cudaStream_t stream,
                                                            bool pooled) {
  const std::string_view name = allocator;
  if (name == "gpuheap") return time_gpuheap({steps, count}, repeats, stream, pooled);
  if (name == "PyTorch") return time_pytorch({steps, count}, repeats, stream);
  return time_malloc_async({steps, count}, repeats, stream);
}
