#include "base/error.hpp"
#include "bindings/bindings.hpp"

namespace gpuheap::bindings {
namespace {

// Another library's stream exists for as long as its object is held. A bare handle promises
// nothing.
bool owns(nb::handle object, const StreamRef& stream) {
  return stream.kind == StreamKind::Borrowed && stream.handle > kPerThreadStream &&
         PyIndex_Check(object.ptr()) == 0;
}

class Buffer {
 public:
  Buffer(std::shared_ptr<Heap> heap, const Request& request, nb::handle stream, nb::handle name)
      : heap_(std::move(heap)),
        address_(heap_->allocate(request)),
        nbytes_(request.nbytes),
        stream_owner_(owns(stream, request.stream) ? nb::borrow(stream) : nb::object()),
        name_(nb::borrow(name)) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { free(); }

  void free() {
    if (std::exchange(freed_, true)) return;
    heap_->try_free(address_, stream_owner_.is_valid());
    stream_owner_.reset();
  }

  void used_on(nb::handle stream) {
    const StreamRef ref = to_stream(*heap_, stream);
    heap_->used_on(address(), ref);
  }

  [[nodiscard]] Address address() const {
    if (freed_) throw InvalidArgument("The buffer was freed.");
    if (heap_->closed()) throw InvalidArgument("The buffer's heap was closed.");
    return address_;
  }

  [[nodiscard]] bool freed() const { return freed_ || heap_->closed(); }
  [[nodiscard]] std::size_t nbytes() const { return nbytes_; }
  [[nodiscard]] int device() const { return heap_->driver().device(); }
  [[nodiscard]] nb::object name() const { return name_; }

  [[nodiscard]] nb::str repr() const {
    return nb::str("<gpuheap.Buffer{} of {} {}>")
        .format(name_.is_none() ? nb::str("") : nb::str(" {!r}").format(name_),
                format_size(nbytes_).c_str(),
                freed() ? "(freed)" : ("at " + format_address(address_)).c_str());
  }

 private:
  std::shared_ptr<Heap> heap_;
  Address address_;
  std::size_t nbytes_;
  nb::object stream_owner_;
  nb::object name_;
  bool freed_ = false;
};

// Anything but a plain integer in range goes to Python, which reads it or says what is wrong.
std::size_t to_size(nb::handle size) {
  if (PyLong_CheckExact(size.ptr())) [[likely]] {
    int overflow = 0;
    const long value = PyLong_AsLongAndOverflow(size.ptr(), &overflow);
    if (value >= 0) return value;
  }
  return nb::cast<std::size_t>(nb::module_::import_("gpuheap.sizes").attr("parse_size")(size));
}

nb::object allocate(const HeapHandle& self, nb::handle nbytes, nb::handle stream, nb::handle align,
                    nb::handle name) {
  if (!name.is_none() && !PyUnicode_Check(name.ptr())) {
    throw InvalidArgument(std::string("A name is text, not ") + nb::repr(name).c_str() + ".");
  }
  const Request request{to_size(nbytes), to_stream(*self.heap, stream), to_size(align)};
  if (request.stream.driver != nullptr && request.stream.driver != &self.heap->driver()) {
    throw InvalidArgument(
        "The stream belongs to device " + std::to_string(request.stream.driver->device()) +
        ", and the heap to device " + std::to_string(self.heap->driver().device()) + ".");
  }
  static const nb::handle type = nb::type<Buffer>();
  nb::object buffer = nb::inst_alloc(type);
  new (nb::inst_ptr<Buffer>(buffer)) Buffer(self.heap, request, stream, name);
  nb::inst_mark_ready(buffer);
  return buffer;
}

}  // namespace

void bind_buffers(nb::module_& module, nb::class_<HeapHandle>& heap_class) {
  nb::class_<Buffer>(module, "Buffer", "One block, freed at the latest when it is collected.",
                     nb::is_weak_referenceable())
      .def_prop_ro("ptr", &Buffer::address)
      .def_prop_ro("nbytes", &Buffer::nbytes)
      .def_prop_ro("device", &Buffer::device)
      .def_prop_ro("name", &Buffer::name)
      .def_prop_ro("freed", &Buffer::freed)
      .def("used_on", &Buffer::used_on, "stream"_a.none(),
           "Keep the block from reuse until the work that `stream` has at the free is done.")
      .def("free", &Buffer::free, "Free the block, in the order of its stream. Twice is harmless.")
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](Buffer& self, const nb::args& /*exception*/) { self.free(); })
      .def("__repr__", &Buffer::repr);

  heap_class.def("alloc", &allocate, "nbytes"_a.none(), "stream"_a = nb::none(),
                 "align"_a.none() = kMinAlignment, "name"_a = nb::none(),
                 "Allocate a block that is ready for work on `stream`.");
}

}  // namespace gpuheap::bindings
