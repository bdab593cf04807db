#pragma once

#include <memory>

#include "frontends/shim/gpu.hpp"

namespace gpuheap::shim {

// One of the driver's pools of device memory. Programs read its statistics, so those include the
// blocks that the heap has served in its place.
struct DriverPool {
  DriverPool(CUmemoryPool pool, Gpu& of, bool plain) : handle(pool), gpu(of), is_plain(plain) {}

  CUmemoryPool handle;
  Gpu& gpu;
  bool is_plain;  // Whether it promises nothing that the heap lacks, such as handles for IPC.
  std::atomic<std::size_t> keeps_bytes{0};  // Its release threshold.
  std::atomic<std::size_t> used_bytes{0};
  std::atomic<std::size_t> most_used_bytes{0};
  std::atomic<std::size_t> reserved_bytes{0};  // What it would still hold, had it served them.
  std::atomic<std::size_t> most_reserved_bytes{0};

  void allocated(std::size_t nbytes);
  void freed(std::size_t nbytes);
};

// Null for a pool of host or managed memory, and for one that was imported.
std::shared_ptr<DriverPool> find_pool(CUmemoryPool handle);

}  // namespace gpuheap::shim
