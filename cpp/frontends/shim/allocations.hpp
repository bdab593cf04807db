#pragma once

// What the program has allocated through the shim and not freed.

#include <optional>

#include "frontends/shim/gpu.hpp"
#include "frontends/shim/pools.hpp"

namespace gpuheap::shim {

struct Allocation {
  Gpu* gpu = nullptr;
  std::size_t nbytes = 0;
  bool on_heap = false;         // Or else the driver has it, and it is only counted.
  CUcontext context = nullptr;  // It goes with this context. One from a pool goes with none.
  std::shared_ptr<DriverPool> pool;
};

// After a failure the call is left to the driver, which has the right error code for it. Unless the
// limit is the cause, the driver may also have ways to make room that the heap lacks.
bool allocate_on_heap(CUdeviceptr* address, Allocation allocation, const StreamRef& stream);
CUresult allocate_in_driver(const CUdeviceptr* address, Allocation allocation,
                            const std::function<CUresult()>& call);

void remember_allocation(Address address, Allocation allocation);
std::optional<Allocation> find_allocation(Address address);
// Whether the bytes begin in a block from cudaMalloc, and go past its end. It is false under the
// checker, which reports the call.
bool overruns(Address address, std::size_t nbytes);
std::optional<Allocation> take_allocation(Address address);
std::vector<std::pair<Address, Allocation>> take_allocations_of(CUcontext context);

// For an allocation that was taken: `call` frees it in the driver.
CUresult free_in_driver(Address address, Allocation allocation,
                        const std::function<CUresult()>& call);
// For an address that is no allocation: the driver must not be handed one that lies in a heap.
CUresult free_unknown(Address address, const std::function<CUresult()>& call);

}  // namespace gpuheap::shim
