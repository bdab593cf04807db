#pragma once

// Blocks from cuMemAlloc, and what the driver says of them.

#include "common.hpp"

// No launch names these blocks, and none is freed.
inline void blocks_behind_handles() {
  use_primary();
  CUipcMemHandle handle;
  for (int turn = 0; turn < 4; ++turn) MUST(cuIpcGetMemHandle(&handle, filled(MiB, 1)));
  const auto make_texture =
      reinterpret_cast<decltype(&cuTexObjectCreate)>(dlsym(RTLD_DEFAULT, "cuTexObjectCreate"));
  for (int turn = 0; turn < 4; ++turn) {
    CUDA_RESOURCE_DESC resource{CU_RESOURCE_TYPE_LINEAR};
    resource.res.linear = {filled(MiB, 1), CU_AD_FORMAT_FLOAT, 1, MiB};
    const CUDA_TEXTURE_DESC reading{};
    CUtexObject texture = 0;
    make_texture(&texture, &resource, &reading, nullptr);  // The simulated driver refuses it.
  }
}

inline void sizes_and_errors() {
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

inline void ranges() {
  use_primary();
  const CUdeviceptr first = filled(1000, 1), second = filled(5 * MiB, 2);
  CUdeviceptr base = 0;
  size_t size = 0;
  for (const CUdeviceptr block : {first, second}) {
    SHOW(cuMemGetAddressRange(&base, &size, block + 700));
    SHOW(base - block);
    SHOW(size);
  }
  MUST(cuMemFree(second));
  SHOW(cuMemGetAddressRange(&base, &size, second) != CUDA_SUCCESS);
}

inline void buffer_that_is_never_cleared() {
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

// Each size often enough for the shim to clear blocks ahead. Some stay, and must be left alone.
inline void small_buffers_in_a_loop() {
  use_primary();
  for (const size_t size : {size_t{300}, size_t{4096}, size_t{70001}, MiB}) {
    std::vector<CUdeviceptr> kept;
    int wrong = 0;
    for (int round = 0; round < 80; ++round) {
      CUdeviceptr block = 0;
      MUST(cuMemAlloc(&block, size));
      wrong += !holds(block, size, 0);
      MUST(cuMemsetD8(block, 7, size));
      if (round % 30 == 0) {
        kept.push_back(block);
      } else {
        MUST(cuMemFree(block));
      }
    }
    for (const CUdeviceptr block : kept) {
      wrong += !holds(block, size, 7);
      MUST(cuMemFree(block));
    }
    SHOW(wrong);
  }
  CUdeviceptr everything = 0;
  if (words[2] != nullptr) SHOW(cuMemAlloc(&everything, std::stoul(words[2])));
}

inline void fills_for_a_loop() {
  use_primary();
  const size_t size = std::stoul(words[2]);
  filled(size, 1);
  for (int round = 0; round < 1000; ++round) {
    CUdeviceptr block = 0;
    MUST(cuMemAlloc(&block, size));
    MUST(cuMemcpyHtoD(block, &round, sizeof round));
    MUST(cuMemFree(block));
  }
  SHOW(ask_simulator("simulatedFills"));
}

inline void calls_that_run_past_the_end() {
  const CUcontext context = use_primary();
  for (const size_t size : {size_t{1000}, size_t{3000000}}) {
    const CUdeviceptr block = filled(size, 1), next = filled(size, 2);
    std::vector<char> host(2 * size);
    SHOW(cuMemsetD8(block + 1, 0, size));
    SHOW(cuMemsetD32(block, 0, size / 2));
    SHOW(cuMemcpyHtoD(block, host.data(), 2 * size));
    SHOW(cuMemcpyDtoH(host.data(), block, size + 1));
    SHOW(cuMemcpyDtoH(host.data(), block + 1, size - 1));
    SHOW(cuMemsetD2D8(block, size / 2, 0, size / 2, 3));
    CUDA_MEMCPY2D rows{};
    rows.srcMemoryType = rows.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    rows.srcDevice = block;
    rows.dstDevice = filled(2 * size, 3);
    rows.srcPitch = rows.dstPitch = rows.WidthInBytes = size / 2;
    for (rows.Height = 2; rows.Height <= 3; ++rows.Height) SHOW(cuMemcpy2DUnaligned(&rows));
    rows.Height = 3;
    rows.srcPitch = 0;
    SHOW(cuMemcpy2DUnaligned(&rows));
    SHOW(cuMemcpyPeer(block, context, rows.dstDevice, context, 2 * size));
    CUgraph graph = nullptr;
    CUgraphNode node = nullptr;
    MUST(cuGraphCreate(&graph, 0));
    const CUDA_MEMSET_NODE_PARAMS fill{block, 0, 0, 1, 2 * size, 1};
    SHOW(cuGraphAddMemsetNode(&node, graph, nullptr, 0, &fill, context));
    SHOW(holds(block, size, 1) && holds(next, size, 2));
  }
}

inline void threads() {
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

inline void attributes() {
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
