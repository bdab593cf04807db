#include <c10/util/ThreadLocalDebugInfo.h>

#include "support.hpp"

TEST("blocks are aligned, keep their contents, and come from the heap") {
  const std::vector<size_t> sizes{1, 511, 513, MiB, MiB + 1, 5 * MiB, 33 * MiB};
  std::vector<DataPtr> blocks;
  for (const size_t nbytes : sizes) blocks.push_back(filled(nbytes, blocks.size() + 1));
  for (size_t i = 0; i < sizes.size(); ++i) {
    CHECK(reinterpret_cast<uintptr_t>(blocks[i].get()) % 512 == 0);
    CHECK(blocks[i].device() == c10::Device(c10::kCUDA, 0));
    CHECK(holds(blocks[i].get(), sizes[i], i + 1));
  }
  CHECK(native_blocks() == (on_heap ? 0 : sizes.size()));
}

TEST("an empty tensor has no memory") {
  const DataPtr empty = allocate(0);
  CHECK(empty.get() == nullptr);
  allocator().recordStream(empty, getStreamFromPool());
  CHECK(allocator().raw_alloc(0) == nullptr);
  allocator().raw_delete(nullptr);
  CHECK(stats().allocation[0].allocated == 0);
}

TEST("raw blocks and tensors are freed by the same deleter") {
  CHECK(has_raw_deleter(allocate(100)));
  void* plain = allocator().raw_alloc(100);
  void* on_stream = allocator().raw_alloc_with_stream(100, getStreamFromPool());
  CHECK(allocated_bytes() == 1024);
  CHECK(native_blocks() == (on_heap ? 0 : 2));
  allocator().raw_delete(plain);
  allocator().raw_deleter()(on_stream);
}

TEST("torch.accelerator finds the same allocator, under PyTorch's own name") {
  CHECK(c10::GetAllocator(c10::kCUDA) == &allocator());
  CHECK((&allocator() != native) == (bridge != nullptr));
  CHECK(allocator().name() == "native");
}

TEST("a tensor may outlive a switch of caching") {
  DataPtr cached = allocate(MiB);
  allocator().enable(false);
  DataPtr uncached = filled(MiB, 1);
  CHECK(allocated_bytes() == MiB);
  cached.clear();
  allocator().enable(true);
  CHECK(holds(uncached.get(), MiB, 1));
}

TEST("a stream reuses its own freed block without waiting") {
  void* const address = allocate(32 * MiB).get();
  const Latch latch(getCurrentCUDAStream());
  CHECK(filled(32 * MiB, 1).get() == address);
  CHECK(filled(32 * MiB, 2).get() == address);
}

TEST("record_stream keeps a freed block until the other stream has read it") {
  constexpr size_t kSize = 20 * MiB;
  const MemPool pool;
  std::function<DataPtr()> make;
  SUBCASE("of an ordinary tensor") {
    make = [] { return allocate(kSize); };
  }
  SUBCASE("of a tensor in a pool") {
    make = [&] { return pool.allocate(kSize); };
  }
  const CUDAStream reader = getStreamFromPool();
  const DataPtr result = allocate(kSize);
  DataPtr source = make();
  make().clear();  // Growing may wait for the device, so the spare block is made before the latch.
  fill(source.get(), kSize, 1);
  synchronize();
  {
    const Latch latch(reader);
    C10_CUDA_CHECK(cudaMemcpyAsync(result.get(), source.get(), kSize, cudaMemcpyDefault, reader));
    allocator().recordStream(source, reader);
    void* const address = source.get();
    source.clear();
    const DataPtr next = make();
    CHECK(next.get() != address);
    fill(next.get(), kSize, 2);
  }
  synchronize();
  CHECK(holds(result.get(), kSize, 1));

  allocate(1).clear();  // PyTorch 2.10 polls its events only in an allocation outside every pool.
  const size_t reserved = reserved_bytes();
  allow(reserved + MiB);
  const DataPtr both[] = {make(), make()};
  CHECK(reserved_bytes() == reserved);
}

TEST("threads free each other's blocks") {
  constexpr int kThreads = 4;
  constexpr int kBlocks = 200;
  std::mutex mutex;
  DataPtr shared;
  const auto work = [&](int value) {
    int intact = 0;
    const CUDAStreamGuard own_stream(getStreamFromPool());
    for (int i = 1; i <= kBlocks; ++i) {
      DataPtr block = filled(i * 1000, value);
      intact += holds(block.get(), i * 1000, value);
      const std::lock_guard guard(mutex);
      std::swap(block, shared);
    }
    return intact;
  };
  std::vector<std::future<int>> threads;
  for (int i = 1; i <= kThreads; ++i) threads.push_back(std::async(std::launch::async, work, i));
  for (auto& thread : threads) CHECK(thread.get() == kBlocks);
  CHECK(stats().allocation[0].freed == kThreads * kBlocks - 1);
}

TEST("statistics count blocks by size, and their peaks and totals can be reset") {
  const DataPtr small = allocate(1000);
  allocate(20 * MiB).clear();
  const caching::DeviceStats now = stats();
  CHECK(now.requested_bytes[0].current == 1000);
  CHECK(now.allocated_bytes[0].current == 1024);
  CHECK(now.allocated_bytes[0].peak == 20 * MiB + 1024);
  CHECK(now.allocation[1].current == 1);
  CHECK(now.allocation[2].freed == 1);
  CHECK(now.reserved_bytes[0].current > 20 * MiB);

  allocator().resetPeakStats(0);
  allocator().resetAccumulatedStats(0);
  CHECK(stats().allocated_bytes[0].peak == 1024);
  CHECK(stats().allocation[0].allocated == 0);
  CHECK_THROWS_AS(allocator().getDeviceStats(100), c10::Error);
}

TEST("the peak is the most that ordinary tensors and pools have held at one time") {
  const MemPool pool;
  allocate(40 * MiB).clear();
  const DataPtr pooled = pool.allocate(30 * MiB);
  CHECK(stats().allocated_bytes[0].peak == 40 * MiB);
  allocate(40 * MiB).clear();
  CHECK(stats().allocated_bytes[0].peak == 70 * MiB);
}

TEST("the profiler hears of each allocation and free") {
  struct Profiler : c10::MemoryReportingInfoBase {
    void reportMemoryUsage(void*, int64_t change, size_t, size_t, c10::Device) override {
      changes.push_back(change);
    }
    bool memoryProfilingEnabled() const override { return true; }
    std::vector<int64_t> changes;
  };
  const auto profiler = std::make_shared<Profiler>();
  const c10::DebugInfoGuard profiling(c10::DebugInfoKind::PROFILER_STATE, profiler);
  allocate(1000).clear();
  CHECK(profiler->changes == std::vector<int64_t>{1024, -1024});
}

TEST("a block lies within its base allocation") {
  const DataPtr blocks[] = {allocate(1000), allocate(1000)};
  auto* const block = static_cast<char*>(blocks[1].get());
  size_t size = 0;
  auto* const base = static_cast<char*>(allocator().getBaseAllocation(block, &size));
  CHECK((base <= block && block + 1000 <= base + size));
  if (stitching) CHECK(allocator().shareIpcHandle(block).handle == "\x7fgpuheap");
}
