// Making buffers, and ending them.

#include <nanobind/stl/optional.h>

#include "frontends/python/arguments.hpp"
#include "frontends/python/buffer.hpp"

namespace gpuheap::bindings {
namespace {

constexpr std::size_t kPitchUnit = 512;  // As `cudaMallocPitch`, so that rows suit textures too.

// Keeps the last record for the next buffer, which saves a tenth of the time. The GIL guards it.
template <class Record>
struct Recycling {
  using value_type = Record;

  Recycling() = default;
  explicit Recycling(const auto& /*for_another_type*/) {}
  bool operator==(const Recycling&) const = default;

  Record* allocate(std::size_t /*one*/) {
    return spare != nullptr ? std::exchange(spare, nullptr) : std::allocator<Record>().allocate(1);
  }
  void deallocate(Record* record, std::size_t /*one*/) {
    if (Record* older = std::exchange(spare, record)) std::allocator<Record>().deallocate(older, 1);
  }

  static inline Record* spare = nullptr;
};

nb::object make_buffer(const HeapHandle& self, Request request, nb::handle stream,
                       nb::handle name) {
  if (!name.is_none() && !PyUnicode_Check(name.ptr())) {
    throw InvalidArgument(std::string("A name is text, not ") + nb::repr(name).c_str() + ".");
  }
  Driver& driver = self.heap->driver();
  if (!stream.is_none()) request.stream = to_stream_on(driver, stream);
  std::optional<std::string> recorded_name;
  if (!name.is_none() && journal::active()) {
    const nb::bytes encoded(name.attr("encode")("utf-8", "backslashreplace"));
    request.name = &recorded_name.emplace(encoded.c_str(), encoded.size());
  }
  auto allocation =
      std::allocate_shared<Allocation>(Recycling<Allocation>(), self.heap, request, stream);
  const Rows rows{allocation->address(), request.nbytes};
  const Allocation& made = *allocation;
  return to_python(made, [&] {
    return Buffer{std::move(allocation), rows, request.nbytes, false, driver.device(),
                  nb::borrow(name)};
  });
}

nb::object allocate(const HeapHandle& self, nb::handle nbytes, nb::handle stream, nb::handle align,
                    nb::handle name) {
  return make_buffer(self, {.nbytes = to_size(nbytes), .alignment = to_size(align)}, stream, name);
}

PyObject* allocate_with_options = nullptr;

// Most calls give only a size, and nanobind's matching of arguments would take an eighth of the
// time.
PyObject* allocate_directly(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                            PyObject* keywords) {
  if (count != 1 || keywords != nullptr || !nb::inst_ready(self)) {
    PyObject* method = PyMethod_New(allocate_with_options, self);
    const nb::object owned = nb::steal(method);
    return method != nullptr ? PyObject_Vectorcall(method, arguments, count, keywords) : nullptr;
  }
  try {
    const HeapHandle& heap = *nb::inst_ptr<HeapHandle>(self);
    return make_buffer(heap, {.nbytes = to_size(arguments[0])}, Py_None, Py_None).release().ptr();
  } catch (const std::exception&) {
    // nanobind translates an exception only as it leaves one of its functions.
    return PyObject_CallNoArgs(nb::cpp_function([] { throw; }).ptr());
  }
}

PyMethodDef alloc_method{
    "alloc", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(allocate_directly)),
    METH_FASTCALL | METH_KEYWORDS,
    "alloc($self, nbytes, stream=None, align=256, name=None)\n--\n\n"
    "Allocate a block that is ready for work on `stream`."};

nb::object allocate_pitched(const HeapHandle& self, nb::handle width_bytes, nb::handle height,
                            nb::handle stream, nb::handle name) {
  Rows rows{0, to_size(width_bytes), to_size(height)};
  rows.pitch = round_up(rows.width, kPitchUnit);
  std::size_t nbytes = 0;
  if (__builtin_mul_overflow(rows.pitch, rows.height, &nbytes)) nbytes = ~std::size_t{0};
  nb::object made = make_buffer(self, {.nbytes = nbytes, .alignment = kPitchUnit}, stream, name);
  Buffer& buffer = *nb::inst_ptr<Buffer>(made);
  rows.address = buffer.rows.address;
  buffer.rows = rows;
  buffer.pitched = true;
  return made;
}

Buffer borrow(const HeapHandle& self, Address address, std::size_t nbytes, nb::handle owner) {
  return {std::make_shared<Allocation>(self.heap, address, owner),
          {address, nbytes},
          nbytes,
          false,
          self.heap->driver().device(),
          nb::none()};
}

Address usable_address(const Buffer& self) {
  if (self.live()->heap()->closed()) self.allocation->require_usable();
  return self.rows.address;
}

bool is_freed(const Buffer& self) {
  return self.allocation == nullptr || self.allocation->heap()->closed();
}

void free_buffer(Buffer& self) {
  self.allocation.reset();
  self.stream_hold.reset();
}

void used_on(const Buffer& self, nb::handle stream) {
  usable_address(self);
  const std::shared_ptr<Allocation> allocation = self.allocation;
  const auto [named, event] = to_stream_or_event(allocation->driver(), stream);
  // The free is ordered on the buffer's own stream, so that is what an event must hold back.
  allocation->used_on(event ? to_stream(allocation->driver(), stream, allocation->stream())
                            : named);
}

template <std::size_t Rows::* kMeasure>
std::optional<std::size_t> if_pitched(const Buffer& self) {
  return self.pitched ? std::optional(self.rows.*kMeasure) : std::nullopt;
}

nb::object make_view(nb::handle self, nb::handle dtype, nb::handle shape) {
  const nb::object claim =
      nb::cast(new Claim(nb::cast<Buffer&>(self).live()), nb::rv_policy::take_ownership);
  return nb::module_::import_("gpuheap._memory.views").attr("View")(self, claim, dtype, shape);
}

nb::str describe(const Buffer& self) {
  return nb::str("<gpuheap.Buffer{} of {} {}>")
      .format(self.name.is_none() ? nb::str("") : nb::str(" {!r}").format(self.name),
              format_size(self.nbytes).c_str(),
              is_freed(self) ? "(freed)" : ("at " + format_address(self.rows.address)).c_str());
}

}  // namespace

void bind_buffers(nb::module_& module, nb::class_<HeapHandle>& heap_class) {
  nb::class_<Buffer> buffer_class(module, "Buffer",
                                  "One block, freed at the latest when it is collected.",
                                  nb::is_weak_referenceable());
  buffer_class.def_prop_ro("ptr", &usable_address)
      .def_ro("nbytes", &Buffer::nbytes)
      .def_ro("device", &Buffer::device)
      .def_ro("name", &Buffer::name)
      .def_prop_ro("freed", &is_freed)
      .def_prop_ro("pitch", &if_pitched<&Rows::pitch>)
      .def_prop_ro("width_bytes", &if_pitched<&Rows::width>)
      .def_prop_ro("height", &if_pitched<&Rows::height>)
      .def("used_on", &used_on, "stream"_a.none(),
           "Keep the block from reuse until the work that `stream` has at the free is done.")
      .def("view", &make_view, "dtype"_a.none() = "uint8", "shape"_a = nb::none(),
           "Return a typed view for other libraries, which keeps the memory from reuse.")
      .def("free", &free_buffer, "Free the block, in the order of its stream. Twice is harmless.")
      .def(
          "__getitem__",
          [](const Buffer& self, nb::handle index) {
            return to_python(*self.live(), [&] { return slice(self, index); });
          },
          "index"_a.none())
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](Buffer& self, const nb::args& /*exception*/) { free_buffer(self); })
      .def("__repr__", &describe);
  bind_buffer_copies(buffer_class);
  const nb::class_<BufferOnForeignStream, Buffer> tracked_class(
      module, "BufferOnForeignStream", nb::is_weak_referenceable(),
      nb::type_slots(collector_slots<BufferOnForeignStream>().data()));

  heap_class
      .def("alloc", &allocate, "nbytes"_a.none(), "stream"_a = nb::none(),
           "align"_a.none() = kMinAlignment, "name"_a = nb::none())
      .def("alloc_pitched", &allocate_pitched, "width_bytes"_a.none(), "height"_a.none(),
           "stream"_a = nb::none(), "name"_a = nb::none(),
           "Allocate `height` rows that each start at a multiple of 512 bytes.")
      .def("_borrow", &borrow, "address"_a, "nbytes"_a, "owner"_a.none());
  allocate_with_options = nb::object(heap_class.attr("alloc")).release().ptr();
  heap_class.attr("alloc") = nb::steal(
      PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(heap_class.ptr()), &alloc_method));
}

}  // namespace gpuheap::bindings
