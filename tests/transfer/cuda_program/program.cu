// A plain CUDA program: gpuheap's calls among the runtime's, on its streams and its memory.

#include <gpuheap/gpuheap.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

#define EXPECT(condition)                                                           \
  if (!(condition)) {                                                               \
    std::printf("line %d: %s (%s)\n", __LINE__, #condition, gpuheapGetLastError()); \
    std::exit(1);                                                                   \
  }

constexpr int kCount = 1 << 20;
constexpr size_t kBytes = kCount * sizeof(int);

__global__ void twice(int* to, const int* from) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  to[index] = 2 * from[index];
}

int main() {
  void* ours = nullptr;
  EXPECT(gpuheapAlloc(&ours, kBytes) == GPUHEAP_SUCCESS);  // Before the runtime has begun.
  cudaStream_t stream = nullptr;
  void* theirs = nullptr;
  void* ordered = nullptr;
  EXPECT(cudaStreamCreate(&stream) == cudaSuccess && cudaMalloc(&theirs, kBytes) == cudaSuccess);
  EXPECT(gpuheapAllocAsync(&ordered, kBytes, stream) == GPUHEAP_SUCCESS);

  std::vector<int> values(kCount);
  std::iota(values.begin(), values.end(), 0);
  EXPECT(gpuheapMemcpyHostToDeviceAsync(ours, values.data(), kBytes, stream) == GPUHEAP_SUCCESS);
  twice<<<kCount / 256, 256, 0, stream>>>(static_cast<int*>(ordered), static_cast<int*>(ours));
  twice<<<kCount / 256, 256, 0, stream>>>(static_cast<int*>(theirs), static_cast<int*>(ordered));
  EXPECT(gpuheapFreeAsync(ordered, stream) == GPUHEAP_SUCCESS);
  EXPECT(gpuheapMemcpyDeviceToHost(values.data(), theirs, kBytes, stream) == GPUHEAP_SUCCESS);
  for (int index = 0; index < kCount; ++index) EXPECT(values[index] == 4 * index);

  constexpr gpuheapResult kRefused = GPUHEAP_ERROR_INVALID_ARGUMENT;
  EXPECT(gpuheapMemset(theirs, 0, kBytes + 1, stream) == kRefused);
  EXPECT(gpuheapMemcpyDeviceToHost(theirs, ours, kBytes, stream) == kRefused);
  EXPECT(gpuheapFree(theirs) == kRefused);
  EXPECT(gpuheapFree(ours) == GPUHEAP_SUCCESS && cudaDeviceSynchronize() == cudaSuccess);
  std::puts("done");
}
