// Doubles a vector, a hundred times over. It knows nothing of gpuheap.

#include <cstdio>
#include <vector>

__global__ void twice(float* to, const float* from, int count) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) to[at] = 2 * from[at];
}

int main() {
  std::vector<float> values(1 << 22, 1);
  const size_t nbytes = values.size() * sizeof(float);
  float* current = nullptr;
  cudaMalloc(&current, nbytes);
  cudaMemcpy(current, values.data(), nbytes, cudaMemcpyHostToDevice);
  for (int step = 0; step < 100; ++step) {
    float* next = nullptr;
    if (cudaMalloc(&next, nbytes) != cudaSuccess) return 1;
    twice<<<values.size() / 256, 256>>>(next, current, values.size());
    cudaFree(current);
    current = next;
  }
  cudaMemcpy(values.data(), current, nbytes, cudaMemcpyDeviceToHost);
  cudaFree(current);
  std::printf("%g\n", values.back());
  return cudaGetLastError() != cudaSuccess;
}
