#include "check/sweeper.hpp"

#include <atomic>

#include "base/error.hpp"
#include "driver/cuda/cuda_driver.hpp"

namespace gpuheap {
namespace {

class HostSweeper final : public Sweeper {
 public:
  explicit HostSweeper(Driver& driver) : driver_(driver) {}

  void queue(const sweep::Sweep& sweep, StreamHandle stream) override {
    run_on(stream, [sweep] { sweep::run_here(sweep); });
  }
  void queue_aside(const sweep::Sweep& sweep) override { sweep::run_here(sweep); }
  std::unique_ptr<Fence> fence_aside() override { return nullptr; }
  void queue_store(Address word, std::uint32_t value, StreamHandle stream) override {
    run_on(stream,
           [=] { std::atomic_ref(*static_cast<std::uint32_t*>(pointer_to(word))) = value; });
  }

 private:
  // An idle stream's work runs at once, since the program's next line may write to the memory.
  void run_on(StreamHandle stream, std::function<void()> work) {
    if (driver_.streams().idle(stream)) return work();
    driver_.streams().call(stream, std::move(work));
  }

  Driver& driver_;
};

class CudaSweeper final : public Sweeper {
 public:
  CudaSweeper(CudaDriver& driver, const void* image)
      : driver_(driver), context_(driver.contexts().primary()) {
    const CudaScope scope(context_);
    CUmodule module = nullptr;
    GPUHEAP_CUDA(cuModuleLoadData, &module, image);
    GPUHEAP_CUDA(cuModuleGetFunction, &kernel_, module, "gpuheap_sweep");
    // An allocation may be waiting for a sweep, which must not queue behind the program's kernels.
    constexpr int kBeyondHighestPriority = -100;  // CUDA takes the highest that it has.
    CUstream aside = nullptr;
    GPUHEAP_CUDA(cuStreamCreateWithPriority, &aside, CU_STREAM_NON_BLOCKING,
                 kBeyondHighestPriority);
    aside_ = reinterpret_cast<StreamHandle>(aside);
  }
  CudaSweeper(const CudaSweeper&) = delete;
  CudaSweeper& operator=(const CudaSweeper&) = delete;
  ~CudaSweeper() override {
    ignoring_errors([&] { driver_.streams().destroy_stream(aside_); });
  }

  void queue(const sweep::Sweep& sweep, StreamHandle stream) override {
    constexpr unsigned kThreads = 256;
    const CudaScope scope(context_);
    void* argument = const_cast<sweep::Sweep*>(&sweep);
    check_cuda(
        launch_(kernel_, sweep.tiles, 1, 1, kThreads, 1, 1, 0, native(stream), &argument, nullptr),
        "cuLaunchKernel");
  }
  void queue_aside(const sweep::Sweep& sweep) override { queue(sweep, aside_); }
  std::unique_ptr<Fence> fence_aside() override { return driver_.streams().fence(aside_); }
  void queue_store(Address word, std::uint32_t value, StreamHandle stream) override {
    const CudaScope scope(context_);
    check_cuda(store_(native(stream), word, value, 0), "cuStreamWriteValue32");
  }

 private:
  Driver& driver_;
  CUcontext context_;
  CUfunction kernel_ = nullptr;
  StreamHandle aside_ = kDefaultStream;
  // Every driver for CUDA 12 has both.
  decltype(&cuLaunchKernel) launch_ =
      reinterpret_cast<decltype(launch_)>(optional_cuda_call("cuLaunchKernel"));
  decltype(&cuStreamWriteValue32) store_ =
      reinterpret_cast<decltype(store_)>(optional_cuda_call("cuStreamWriteValue32_v2"));
};

}  // namespace

std::unique_ptr<Sweeper> host_sweeper(Driver& driver) {
  return std::make_unique<HostSweeper>(driver);
}

std::unique_ptr<Sweeper> cuda_sweeper(Driver& driver, const void* image) {
  return std::make_unique<CudaSweeper>(static_cast<CudaDriver&>(driver), image);
}

}  // namespace gpuheap
