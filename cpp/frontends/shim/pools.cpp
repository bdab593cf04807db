#include "frontends/shim/pools.hpp"

#include <cstring>
#include <map>

#include "frontends/shim/hooks.hpp"

namespace gpuheap::shim {
namespace {

SpinLock lock;
auto& pools = *new std::map<CUmemoryPool, std::shared_ptr<DriverPool>>;

std::shared_ptr<DriverPool> add_pool(CUmemoryPool handle, Gpu& gpu, bool is_plain) {
  const auto pool = std::make_shared<DriverPool>(handle, gpu, is_plain);
  const std::lock_guard guard(lock);
  return pools.try_emplace(handle, pool).first->second;
}

void raise_to(std::atomic<std::size_t>& most, std::size_t value) {
  for (std::size_t seen = most; seen < value && !most.compare_exchange_weak(seen, value);) {
  }
}

}  // namespace

void DriverPool::allocated(std::size_t nbytes) {
  const std::size_t used = used_bytes += nbytes;
  raise_to(most_used_bytes, used);
  raise_to(reserved_bytes, round_up(used, kGranule));
  raise_to(most_reserved_bytes, reserved_bytes);
}

void DriverPool::freed(std::size_t nbytes) {
  const std::size_t used = used_bytes -= nbytes;
  if (reserved_bytes <= keeps_bytes) return;
  const std::size_t kept = std::max<std::size_t>(keeps_bytes, round_up(used, kGranule));
  const std::size_t before = reserved_bytes.exchange(kept);
  ignoring_errors([&] { gpu.idle.freed(before - std::min(before, kept)); });
}

std::shared_ptr<DriverPool> find_pool(CUmemoryPool handle) {
  if (const std::lock_guard guard(lock); pools.contains(handle)) return pools.at(handle);
  for (Gpu* gpu : Gpu::all()) {
    CUmemoryPool own = nullptr;
    cuda().cuDeviceGetDefaultMemPool(&own, gpu->driver.contexts().device());
    if (own != nullptr && own == handle) return add_pool(handle, *gpu, /*is_plain=*/true);
  }
  return nullptr;
}

CUresult create_pool(const Original& original, CUmemoryPool* handle, const CUmemPoolProps* wanted) {
  const CUresult result = original(handle, wanted);
  if (result != CUDA_SUCCESS || wanted->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
      wanted->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return result;
  }
  // The bytes are compared, since a newer CUDA may have given a meaning to the reserved ones.
  const CUmemPoolProps plain{.allocType = wanted->allocType, .location = wanted->location};
  // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison)
  add_pool(*handle, Gpu::of(wanted->location.id), std::memcmp(&plain, wanted, sizeof plain) == 0);
  return result;
}

CUresult destroy_pool(const Original& original, CUmemoryPool handle) {
  const std::shared_ptr<DriverPool> pool = find_pool(handle);
  if (pool != nullptr) {
    trim_pool({reinterpret_cast<void*>(cuda().cuMemPoolTrimTo)}, handle, 0);
    CUmemoryPool own = nullptr;
    cuda().cuDeviceGetDefaultMemPool(&own, pool->gpu.driver.contexts().device());
    if (const std::lock_guard guard(lock); handle != own) {
      pool->keeps_bytes = 0;
      pools.erase(handle);
    }
  }
  return original(handle);
}

CUresult get_pool_attribute(const Original& original, CUmemoryPool handle,
                            CUmemPool_attribute attribute, void* value) {
  const CUresult result = original(handle, attribute, value);
  const std::shared_ptr<DriverPool> pool = result == CUDA_SUCCESS ? find_pool(handle) : nullptr;
  if (pool == nullptr) return result;
  const auto add_if = [&](CUmemPool_attribute wanted, std::size_t bytes) {
    if (attribute == wanted) *static_cast<cuuint64_t*>(value) += bytes;
  };
  add_if(CU_MEMPOOL_ATTR_USED_MEM_CURRENT, pool->used_bytes);
  add_if(CU_MEMPOOL_ATTR_USED_MEM_HIGH, pool->most_used_bytes);
  add_if(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, pool->reserved_bytes);
  add_if(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, pool->most_reserved_bytes);
  return result;
}

CUresult set_pool_attribute(const Original& original, CUmemoryPool handle,
                            CUmemPool_attribute attribute, void* value) {
  const CUresult result = original(handle, attribute, value);
  const std::shared_ptr<DriverPool> pool = result == CUDA_SUCCESS ? find_pool(handle) : nullptr;
  if (pool == nullptr) return result;
  if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH) pool->most_used_bytes = 0;
  if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) pool->most_reserved_bytes = 0;
  if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
    pool->keeps_bytes = *static_cast<const cuuint64_t*>(value);
    pool->freed(0);
  }
  return result;
}

CUresult trim_pool(const Original& original, CUmemoryPool handle, std::size_t bytes_to_keep) {
  const CUresult result = original(handle, bytes_to_keep);
  const std::shared_ptr<DriverPool> pool = result == CUDA_SUCCESS ? find_pool(handle) : nullptr;
  if (pool == nullptr) return result;
  const std::size_t kept = std::max(bytes_to_keep, round_up(pool->used_bytes, kGranule));
  if (pool->reserved_bytes <= kept && pool->keeps_bytes > 0) return result;
  pool->reserved_bytes = std::min<std::size_t>(pool->reserved_bytes, kept);
  if (pool->gpu.heap_if_used() != nullptr) ignoring_errors([&] { pool->gpu.idle.release(); });
  return result;
}

}  // namespace gpuheap::shim
