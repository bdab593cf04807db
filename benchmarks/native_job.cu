// A plain CUDA program: a heat equation, with fresh scratch memory and a reduction in each step.
// It prints the seconds of its steps, and its result.

#include <chrono>
#include <cstdio>
#include <cstdlib>

constexpr int kSide = 4096;
constexpr int kThreads = 256;
constexpr int kBlocks = kSide * kSide / kThreads;
constexpr size_t kBytes = sizeof(float) * kSide * kSide;

__global__ void heat(float* grid) {
  const int at = blockIdx.x * kThreads + threadIdx.x;
  grid[at] = at % 1009;
}

__global__ void diffuse(float* to, const float* from) {
  const int at = blockIdx.x * kThreads + threadIdx.x;
  const int x = at % kSide, y = at / kSide;
  const bool edge = x == 0 || y == 0 || x == kSide - 1 || y == kSide - 1;
  to[at] = edge ? 0 : (from[at - 1] + from[at + 1] + from[at - kSide] + from[at + kSide]) / 4;
}

__global__ void sum_columns(float* sums, const float* grid) {
  const int x = blockIdx.x * kThreads + threadIdx.x;
  float sum = 0;
  for (int y = 0; y < kSide; y += 64) sum += grid[y * kSide + x];
  sums[x] = sum;
}

float step(float* grid) {
  float *scratch = nullptr, *sums = nullptr, middle = 0;
  cudaMalloc(&scratch, kBytes);
  cudaMalloc(&sums, sizeof(float) * kSide);
  for (int pass = 0; pass < 5; ++pass) {
    diffuse<<<kBlocks, kThreads>>>(scratch, grid);
    diffuse<<<kBlocks, kThreads>>>(grid, scratch);
  }
  sum_columns<<<kSide / kThreads, kThreads>>>(sums, grid);
  cudaMemcpy(&middle, sums + kSide / 2, sizeof middle, cudaMemcpyDeviceToHost);
  cudaFree(sums);
  cudaFree(scratch);
  return middle;
}

int main(int, char** words) {
  const int steps = std::atoi(words[1]);
  float* grid = nullptr;
  cudaMalloc(&grid, kBytes);
  heat<<<kBlocks, kThreads>>>(grid);
  float result = step(grid);
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < steps; ++i) result = step(grid);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  cudaFree(grid);
  std::printf("steps: %.9f %a\n", seconds.count(), result);
  return cudaGetLastError() != cudaSuccess;
}
