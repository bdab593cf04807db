// Programs over CUDA's runtime and libraries. The first argument names one, and it prints a digest
// of its result. A second argument is the path of the library that it needs.

#include <dlfcn.h>
#include <thrust/device_vector.h>
#include <thrust/host_vector.h>
#include <thrust/sort.h>

#include <cstdio>
#include <cub/device/device_scan.cuh>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#define MUST(call)                                               \
  if (const int failure = (call)) {                              \
    std::fprintf(stderr, "%s failed with %d\n", #call, failure); \
    std::exit(1);                                                \
  }

constexpr int kCount = 1 << 20;
const char* library_path;

__global__ void scramble(float* values, int count) {
  const unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) values[at] = (at * 2654435761U) % 97;
}

__global__ void add(float* to, const float* from) {
  to[blockIdx.x * blockDim.x + threadIdx.x] += from[blockIdx.x * blockDim.x + threadIdx.x];
}

__global__ void sample(float* to, cudaTextureObject_t line, cudaTextureObject_t plane) {
  to[threadIdx.x] = tex1Dfetch<float>(line, threadIdx.x) + tex2D<float>(plane, threadIdx.x, 2);
}

__global__ void fault() { *static_cast<volatile int*>(nullptr) = 1; }

float* scrambled(int count) {
  float* values = nullptr;
  MUST(cudaMalloc(&values, count * sizeof(float)));
  scramble<<<count / 256 + 1, 256>>>(values, count);
  MUST(cudaDeviceSynchronize());
  return values;
}

void print_digest(const float* values, int count) {
  std::string bytes(count * sizeof(float), '\0');
  MUST(cudaMemcpy(bytes.data(), values, bytes.size(), cudaMemcpyDeviceToHost));
  std::printf("%zx\n", std::hash<std::string>{}(bytes));
}

template <class... Arguments>
int call(const char* name, Arguments... arguments) {
  void* function = dlsym(dlopen(library_path, RTLD_NOW), name);
  return function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
}

void with_thrust() {
  for (int count = 1000; count <= kCount; count *= 4) {
    const thrust::device_ptr<float> source(scrambled(count));
    thrust::device_vector<float> values(source, source + count);
    thrust::sort(values.begin(), values.end());
    print_digest(values.data().get(), count);
  }
}

void with_cub() {
  float *values = scrambled(1 << 16), *sums = scrambled(1 << 16);
  void* scratch = nullptr;
  size_t nbytes = 0;
  MUST(cub::DeviceScan::InclusiveSum(nullptr, nbytes, values, sums, 1 << 16));
  MUST(cudaMallocAsync(&scratch, nbytes, nullptr));
  MUST(cub::DeviceScan::InclusiveSum(scratch, nbytes, values, sums, 1 << 16));
  MUST(cudaFreeAsync(scratch, nullptr));
  print_digest(sums, 1 << 16);
}

void with_cublas() {
  float *a = scrambled(kCount), *product = scrambled(kCount);
  const float one = 1, zero = 0;
  void* handle = nullptr;
  MUST(call("cublasCreate_v2", &handle));
  MUST(call("cublasSgemm_v2", handle, 0, 0, 1024, 1024, 1024, &one, a, 1024, a, 1024, &zero,
            product, 1024));
  print_digest(product, kCount);
  MUST(call("cublasDestroy_v2", handle));
}

void with_cufft() {
  constexpr int kComplexToComplex = 0x29, kLength = 100003;
  float* values = scrambled(2 * kLength);
  int plan = 0;
  MUST(call("cufftPlan1d", &plan, kLength, kComplexToComplex, 1));
  MUST(call("cufftExecC2C", plan, values, values, -1));
  print_digest(values, 2 * kLength);
  MUST(call("cufftDestroy", plan));
}

void textures() {
  for (int count = 33; count < 200; count += 16) {
    cudaResourceDesc line{cudaResourceTypeLinear}, plane{cudaResourceTypePitch2D};
    line.res.linear = {scrambled(count), cudaCreateChannelDesc<float>(), count * sizeof(float)};
    auto& rows = plane.res.pitch2D = {nullptr, cudaCreateChannelDesc<float>(), 33, 3};
    MUST(cudaMallocPitch(&rows.devPtr, &rows.pitchInBytes, 33 * sizeof(float), 3));
    MUST(cudaMemset2D(rows.devPtr, rows.pitchInBytes, 0x40, 33 * sizeof(float), 3));
    const cudaTextureDesc reading{};
    cudaTextureObject_t first = 0, second = 0;
    MUST(cudaCreateTextureObject(&first, &line, &reading, nullptr));
    MUST(cudaCreateTextureObject(&second, &plane, &reading, nullptr));
    float* result = scrambled(32);
    sample<<<1, 32>>>(result, first, second);
    print_digest(result, 32);
  }
}

void graphs() {
  float *total = scrambled(kCount), *temporary = nullptr;
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  MUST(cudaStreamCreate(&stream));
  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  MUST(cudaMallocAsync(&temporary, kCount * sizeof(float), stream));
  scramble<<<kCount / 256, 256, 0, stream>>>(temporary, kCount);
  add<<<kCount / 256, 256, 0, stream>>>(total, temporary);
  MUST(cudaFreeAsync(temporary, stream));
  MUST(cudaStreamEndCapture(stream, &graph));
  size_t nodes = 0;
  MUST(cudaGraphGetNodes(graph, nullptr, &nodes));
  std::printf("%zu nodes\n", nodes);
  MUST(cudaGraphInstantiate(&runnable, graph));
  for (int replay = 0; replay < 3; ++replay) {
    MUST(cudaGraphLaunch(runnable, stream));
    MUST(cudaFree(scrambled(kCount)));
  }
  print_digest(total, kCount);
}

void reset() {
  for (int round = 0; round < 3; ++round) {
    with_cub();
    MUST(cudaDeviceReset());
  }
}

void calls_after_a_fault() {
  float *kept = scrambled(kCount), *more = nullptr;
  MUST(cudaFree(scrambled(kCount)));
  fault<<<1, 1>>>();
  std::printf("%d\n", cudaDeviceSynchronize());
  std::printf("%d\n", cudaMalloc(&more, kCount));
  std::printf("%d\n", cudaMallocAsync(&more, kCount, nullptr));
  std::printf("%d\n", cudaFree(kept));
  std::printf("%d\n", cudaDeviceReset());
}

int main(int, char** words) {
#define CASE(name) \
  {                \
    #name, name    \
  }
  const std::map<std::string_view, void (*)()> cases{
      CASE(with_thrust), CASE(with_cub), CASE(with_cublas), CASE(with_cufft),
      CASE(textures),    CASE(graphs),   CASE(reset),       CASE(calls_after_a_fault)};
  library_path = words[2];
  cases.at(words[1])();
}
