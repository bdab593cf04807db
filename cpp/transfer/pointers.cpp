#include "transfer/pointers.hpp"

#include "base/error.hpp"
#include "driver/choice.hpp"
#include "runtime/runtime.hpp"

namespace gpuheap {
namespace {

using Kind = Location::Kind;

std::string describe(Span block, const char* what) {
  return std::string("the ") + what + " of " + std::to_string(block.size()) + " bytes at " +
         format_address(block.begin);
}

AllocationHook* hook_of(Driver* device) {
  return allocation_hook(device != nullptr ? *device : current_device(default_driver()));
}

[[noreturn]] void refuse_free(Address address, const Location& found) {
  const std::string cannot = "Cannot free " + format_address(address) + ": ";
  if (found.kind == Kind::Elsewhere) throw InvalidArgument(cannot + "gpuheap did not allocate it.");
  if (found.kind == Kind::Unused) {
    throw InvalidArgument(cannot + "it is in no live block. Was it freed already?");
  }
  if (found.kind == Kind::PrivatePages) {
    throw InvalidArgument(cannot + "it lies in an arena, which frees its own blocks.");
  }
  if (address != found.span.begin) {
    throw InvalidArgument(cannot + "it points " + std::to_string(address - found.span.begin) +
                          " bytes into " + describe(found.span, "block") + ".");
  }
  const char* owner = found.library == Library::Buffers ? "a Buffer" : name_of(found.library);
  throw InvalidArgument(cannot + describe(found.span, "block") + " belongs to " + owner +
                        ", which frees it.");
}

}  // namespace

Address allocate_pointer(Driver& device, std::size_t nbytes, const StreamRef& stream) {
  return runtime().shared_heap(device)->allocate(
      {.nbytes = nbytes, .stream = stream, .library = Library::Pointers});
}

void free_pointer(Address address, const StreamRef& stream) {
  if (address == 0) return;
  const auto [found, device, heap] = locate_in_any_heap(address);
  const auto is_inherited = [](const std::shared_ptr<Heap>& each) { return each->forks() > 0; };
  if (found.kind == Kind::Elsewhere && std::ranges::any_of(*runtime().heaps(), is_inherited))
    return;
  if (found.kind != Kind::Block || found.span.begin != address ||
      found.library != Library::Pointers) {
    if (AllocationHook* hook = hook_of(device)) hook->refused_free(address, nullptr);
    refuse_free(address, found);
  }
  heap->used_on(address, stream);
  heap->free(address);
}

Driver& device_of(Address address, std::size_t nbytes) {
  const auto [found, device, heap] = locate_in_any_heap(address);
  const bool overruns = address > found.span.end || nbytes > found.span.end - address;
  if (found.kind == Kind::Unused || (found.kind == Kind::Block && overruns)) {
    if (AllocationHook* hook = allocation_hook(*device)) {
      hook->refused_access({address, address + std::min(nbytes, kUnlimited)});
    }
  }
  if (found.kind == Kind::Block || found.kind == Kind::PrivatePages) {
    require_inside(found.span, found.kind == Kind::Block ? "block" : "arena", address, nbytes);
    return *device;
  }
  if (found.kind == Kind::Unused) {
    throw InvalidArgument(format_address(address) + " is in no live block. Was it freed?");
  }
  const DriverKind kind = default_driver();
  const KnownMemory known = current_device(kind).memory().identify(address);
  if (known.kind != KnownMemory::Kind::OnDevice && known.kind != KnownMemory::Kind::Managed) {
    throw InvalidArgument(format_address(address) + " is in no block of device memory.");
  }
  require_inside(known.allocation, "allocation", address, nbytes);
  return open_driver(kind, known.device);
}

void require_inside(Span block, const char* what, Address address, std::size_t nbytes) {
  if (address <= block.end && nbytes <= block.end - address) return;
  throw InvalidArgument("The " + std::to_string(nbytes) + " bytes at offset " +
                        std::to_string(address - block.begin) + " run past the end of " +
                        describe(block, what) + ".");
}

}  // namespace gpuheap
