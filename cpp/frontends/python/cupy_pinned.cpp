// CuPy's allocator of pinned memory.

#include <bit>
#include <utility>

#include "frontends/python/libraries.hpp"
#include "pinned/pinned_heap.hpp"
#include "runtime/library_contexts.hpp"

namespace gpuheap::bindings {
namespace {

PinnedHeap& heap() { return runtime().pinned_heap(DriverKind::Cuda); }

// What CuPy expects of a `PinnedMemory`.
struct CuPyPinnedMemory {
  explicit CuPyPinnedMemory(std::size_t nbytes)
      : ptr(heap().try_allocate(nbytes, nullptr, Library::CuPy)), size(nbytes) {}
  CuPyPinnedMemory(const CuPyPinnedMemory&) = delete;
  CuPyPinnedMemory& operator=(const CuPyPinnedMemory&) = delete;
  ~CuPyPinnedMemory() { free(); }

  void free() {
    size = 0;
    heap().free(std::exchange(ptr, 0));
  }

  Address ptr;
  std::size_t size;
};

struct CuPyPinnedAllocator {
  nb::object pointer_type;
  nb::object make_error;
  nb::object malloc_natively;

  [[nodiscard]] nb::object malloc(std::size_t nbytes) const {
    if (!serves_current_context(current_device(DriverKind::Cuda))) return malloc_natively(nbytes);
    // Programs see the rounded size as the length of the buffer, and may use all of it.
    if (nbytes > 0 && nbytes < kUnlimited)
      nbytes = std::bit_ceil(std::max(nbytes, kLibraryAlignment));
    const nb::object memory = nb::inst_alloc(type_of<CuPyPinnedMemory>());
    const auto* block = new (nb::inst_ptr<CuPyPinnedMemory>(memory)) CuPyPinnedMemory(nbytes);
    nb::inst_mark_ready(memory);
    if (block->ptr == 0 && nbytes > 0) raise_exception(make_error());
    return pointer_type(memory, 0);
  }
};

}  // namespace

void bind_cupy_pinned(nb::module_& module) {
  nb::class_<CuPyPinnedMemory>(module, "CuPyPinnedMemory", nb::is_weak_referenceable())
      .def_ro("ptr", &CuPyPinnedMemory::ptr)
      .def_ro("size", &CuPyPinnedMemory::size)
      .def("free", &CuPyPinnedMemory::free)
      .def("__int__", [](const CuPyPinnedMemory& self) { return self.ptr; });
  nb::class_<CuPyPinnedAllocator>(module, "CuPyPinnedAllocator")
      .def(nb::init<nb::object, nb::object, nb::object>())
      .def("malloc", &CuPyPinnedAllocator::malloc, "size"_a)
      .def_static("trim", [] { heap().trim(Library::CuPy); })
      .def_static("idle_bytes", [] {
        const Stats stats = heap().stats();
        return stats.held_bytes - stats.live_bytes;
      });
}

}  // namespace gpuheap::bindings
