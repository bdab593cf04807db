#pragma once

#include <nanobind/nanobind.h>

#include "heap/registry.hpp"

namespace gpuheap::bindings {

namespace nb = nanobind;
using namespace nb::literals;  // NOLINT(google-build-using-namespace)

void bind_errors();
void bind_interpreter_lock();
void bind_drivers(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_heaps(nb::module_& module);

// Runs `body` with the GIL from any thread, unless the interpreter has shut down.
void with_interpreter(const std::function<void()>& body);

// Runs a callable on a stream. An exception that it raises is appended to `failures`.
void queue_callable(Driver& driver, StreamHandle stream, nb::handle function, nb::handle failures);

// A stream of our own, and what its functions have raised since it was last synchronized.
class Stream {
 public:
  explicit Stream(Heap& heap) : owned(heap) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  void synchronize();

  OwnedStream owned;
  nb::list failures;
};

// `None`, one of ours, a handle, or an object with `__cuda_stream__`.
StreamRef to_stream(const Heap& heap, nb::handle stream);

// What `Heap` and `Buffer` are in Python.
struct HeapHandle {
  std::shared_ptr<Heap> heap;
};

void bind_buffers(nb::module_& module, nb::class_<HeapHandle>& heap_class);

}  // namespace gpuheap::bindings
