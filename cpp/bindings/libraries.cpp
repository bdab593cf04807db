// A shared heap as Numba and cuda.core use it: addresses in, addresses out.

#include "bindings/libraries.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "base/error.hpp"

namespace gpuheap::bindings {
namespace {

Library library_named(std::string_view name) {
  const auto* found = std::ranges::find(kLibraryNames, name);
  if (found == kLibraryNames.end()) {
    throw InvalidArgument("No library is called '" + std::string(name) + "'.");
  }
  return static_cast<Library>(found - kLibraryNames.begin());
}

class LibraryHeap {
 public:
  LibraryHeap(const HeapHandle& heap, std::string_view library)
      : heap_(heap.heap), library_(library_named(library)) {}

  Address allocate(std::size_t nbytes, StreamHandle stream) {
    return heap_->allocate(request_for(nbytes, {stream}));
  }

  // Such a block comes back only after the whole device has passed its free, so a loop that runs
  // ahead of the device would fill it with dead blocks. cuMemFree prevents that by waiting, and so
  // does this, once a few are outstanding.
  Address allocate_for_any_stream(std::size_t nbytes) {
    constexpr std::size_t kBlocksAhead = 4;
    constexpr std::size_t kSmallestBacklog = 64 * MiB;
    const Request request = request_for(nbytes, kAnyStream);
    const std::size_t idle = heap_->idle_bytes();
    const bool inspected = inspector(heap_->driver()) != nullptr;  // Which has a brake of its own.
    if (idle >= kSmallestBacklog && idle / kBlocksAhead >= nbytes && !inspected) {
      Request without_growth = request;
      without_growth.effort = Effort::Wait;
      without_growth.ceiling = heap_->stats().held_bytes;
      if (const Address address = heap_->try_allocate(without_growth)) return address;
    }
    return heap_->allocate(request);
  }

  void free(Address address, std::optional<StreamHandle> stream) {
    // It fails where no stream may be named: in a host function, a forked child or a lost context.
    if (stream) ignoring_errors([&] { heap_->used_on(address, {*stream}); });
    heap_->try_free(address);
  }

  // For a library that keeps its own allocator. A size of zero frees.
  void observe_block(Address address, std::size_t nbytes, StreamHandle stream) {
    const StackId stack = journal::stack_if_wanted();
    if (nbytes == 0) return journal::freed(address, stack);
    heap_->note_outside_block({address, nbytes, stream, library_}, stack);
  }

  void observe_use(std::size_t live_bytes, std::size_t live_blocks, std::size_t held_bytes,
                   std::size_t allocations) {
    heap_->set_outside_use({live_bytes, live_blocks, held_bytes, allocations}, library_);
  }

  std::string explain_shortage(std::size_t nbytes, const std::string& headline) {
    return heap_->explain_shortage(nbytes, headline);
  }

  std::size_t idle_bytes() { return heap_->idle_bytes(); }

  // Its start and size.
  std::optional<std::pair<Address, std::size_t>> block_around(Address address) {
    const Location found = heap_->locate(address);
    if (found.kind != Location::Kind::Block) return std::nullopt;
    return std::pair(found.span.begin, found.span.size());
  }

 private:
  [[nodiscard]] Request request_for(std::size_t nbytes, StreamRef stream) const {
    return {
        .nbytes = nbytes, .stream = stream, .alignment = kLibraryAlignment, .library = library_};
  }

  std::shared_ptr<Heap> heap_;
  Library library_;
};

}  // namespace

void bind_libraries(nb::module_& module) {
  nb::class_<LibraryHeap>(module, "LibraryHeap")
      .def(nb::init<const HeapHandle&, std::string_view>())
      .def("allocate", &LibraryHeap::allocate)
      .def("allocate_for_any_stream", &LibraryHeap::allocate_for_any_stream)
      .def("free", &LibraryHeap::free, "address"_a, "stream"_a = nb::none())
      .def("observe_block", &LibraryHeap::observe_block)
      .def("observe_use", &LibraryHeap::observe_use)
      .def("explain_shortage", &LibraryHeap::explain_shortage)
      .def("idle_bytes", &LibraryHeap::idle_bytes)
      .def("block_around", &LibraryHeap::block_around);
  bind_cupy(module);
  bind_cupy_pinned(module);
  bind_numpy(module);
}

}  // namespace gpuheap::bindings
