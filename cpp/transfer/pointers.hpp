#pragma once

// What the calls on plain addresses share, in C and in Python: they must find out for themselves
// whose memory an address is.

#include "pool/request.hpp"

namespace gpuheap {

// From the shared heap. On `kAnyStream` they are `cudaMalloc` and `cudaFree`.
Address allocate_pointer(Driver& device, std::size_t nbytes, const StreamRef& stream);
void free_pointer(Address address, const StreamRef& stream);

// The device that has `nbytes` at `address`, in one block of any heap or, on CUDA, in one
// allocation of anyone's. Throws otherwise.
Driver& device_of(Address address, std::size_t nbytes);

// `what` is a noun for `block`.
void require_inside(Span block, const char* what, Address address, std::size_t nbytes);

}  // namespace gpuheap
