#pragma once

// The native half of the adapters in gpuheap/adapters: what runs for each array of a library.

#include "frontends/python/interrupts.hpp"

namespace gpuheap::bindings {

void bind_libraries(nb::module_& module);
void bind_cupy(nb::module_& module);
void bind_cupy_pinned(nb::module_& module);
void bind_numpy(nb::module_& module);

// What cudaMalloc gives in practice, and so what the libraries' kernels may have come to expect.
inline constexpr std::size_t kLibraryAlignment = 512;

[[noreturn]] inline void raise_exception(nb::handle exception) {
  if (!set_kept_interrupt()) PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

}  // namespace gpuheap::bindings
