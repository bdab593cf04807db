// Memory from cudaMallocHost. It stays the driver's, and is counted and recorded as pinned memory.

#include "frontends/shim/pinned.hpp"

#include <map>

#include "frontends/shim/gpu.hpp"
#include "frontends/shim/hooks.hpp"
#include "record/events.hpp"
#include "runtime/runtime.hpp"

namespace gpuheap::shim {
namespace {

struct Pinned {
  std::size_t nbytes;
  CUcontext context;
};

SpinLock lock;
auto& blocks = *new std::map<Address, Pinned>;

void announce(Event::Kind kind, Address address, std::size_t nbytes) {
  runtime().pinned_heap(DriverKind::Cuda).count_outside(nbytes, kind == Event::Kind::AllocPinned);
  if (observed()) publish({kind, address, nbytes});
}

void forget(Address address) {
  std::unique_lock guard(lock);
  const auto entry = blocks.extract(address);
  guard.unlock();
  if (entry) announce(Event::Kind::FreePinned, address, entry.mapped().nbytes);
}

}  // namespace

CUresult allocate_pinned(const Original& original, void** memory, std::size_t nbytes, Word flags) {
  const CUresult result = original(memory, nbytes, flags);
  if (result != CUDA_SUCCESS || nbytes == 0) return result;
  const Pinned block{nbytes, current_context()};
  if (const std::lock_guard guard(lock); true) blocks[address_of(*memory)] = block;
  announce(Event::Kind::AllocPinned, address_of(*memory), nbytes);
  return result;
}

CUresult free_pinned(const Original& original, void* memory) {
  forget(address_of(memory));
  return original(memory);
}

void forget_pinned_memory_of(CUcontext ended) {
  std::vector<Address> gone;
  if (const std::lock_guard guard(lock); true) {
    for (const auto& [address, block] : blocks) {
      if (block.context == ended) gone.push_back(address);
    }
  }
  std::ranges::for_each(gone, forget);
}

}  // namespace gpuheap::shim
