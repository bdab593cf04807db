#include <nanobind/stl/string.h>

#include "base/error.hpp"
#include "frontends/python/arguments.hpp"
#include "frontends/python/host_arrays.hpp"
#include "pinned/pinned_heap.hpp"

namespace gpuheap::bindings {
namespace {

class PinnedBuffer {
 public:
  PinnedBuffer(PinnedHeap& heap, std::size_t nbytes)
      : heap_(heap), address_(heap.allocate(nbytes)), nbytes_(nbytes) {}
  PinnedBuffer(const PinnedBuffer&) = delete;
  PinnedBuffer& operator=(const PinnedBuffer&) = delete;
  ~PinnedBuffer() { free(); }

  // Arrays over the block keep it, as views keep a block of the device.
  void free() {
    if (!std::exchange(freed_, true)) let_go();
  }

  [[nodiscard]] Address address() const {
    if (freed_) throw InvalidArgument("The pinned buffer was freed.");
    return address_;
  }

  void keep_for(nb::handle argument) const {
    Driver& device = current_device(heap_.driver_kind());
    const auto [stream, event] = to_stream_or_event(device, argument);
    // Another library's event may be destroyed or recorded again, so only a stream can wait for it.
    const StreamRef waits = event != nullptr ? to_stream(device, argument) : stream;
    const Address block = address();
    const Waiting waiting;
    heap_.keep_for(block, waits.driver_or(device), waits.handle);
  }

  [[nodiscard]] std::size_t nbytes() const { return nbytes_; }
  [[nodiscard]] bool freed() const { return freed_; }

  static int get_buffer(PyObject* object, Py_buffer* view, int flags) {
    PinnedBuffer& self = *nb::inst_ptr<PinnedBuffer>(object);
    view->obj = nullptr;
    if (!nb::inst_ready(object) || self.freed_) {
      PyErr_SetString(invalid_argument_type().ptr(), "The pinned buffer was freed.");
      return -1;
    }
    static char nothing = 0;  // Some consumers take a null pointer for a failure.
    void* memory = self.nbytes_ > 0 ? pointer_to(self.address_) : &nothing;
    const auto length = static_cast<Py_ssize_t>(self.nbytes_);
    if (PyBuffer_FillInfo(view, object, memory, length, /*readonly=*/0, flags) != 0) return -1;
    ++self.holders_;
    return 0;
  }

  static void release_buffer(PyObject* object, Py_buffer* /*view*/) {
    nb::inst_ptr<PinnedBuffer>(object)->let_go();
  }

 private:
  void let_go() {
    if (--holders_ == 0) heap_.free(address_);
  }

  PinnedHeap& heap_;
  Address address_;
  std::size_t nbytes_;
  std::size_t holders_ = 1;
  bool freed_ = false;
};

const std::array<PyType_Slot, 3> kBufferSlots{
    {{Py_bf_getbuffer, reinterpret_cast<void*>(PinnedBuffer::get_buffer)},
     {Py_bf_releasebuffer, reinterpret_cast<void*>(PinnedBuffer::release_buffer)},
     {0, nullptr}}};

nb::object allocate(nb::handle nbytes, nb::handle driver) {
  PinnedHeap& heap = runtime().pinned_heap(driver_or_default(driver));
  nb::object buffer = nb::inst_alloc(type_of<PinnedBuffer>());
  new (nb::inst_ptr<PinnedBuffer>(buffer)) PinnedBuffer(heap, to_size(nbytes));
  nb::inst_mark_ready(buffer);
  return buffer;
}

template <auto kHeapOf>
nb::tuple stats_of(nb::handle driver) {
  return to_tuple((runtime().*kHeapOf)(driver_or_default(driver)).stats());
}

std::string describe(const PinnedBuffer& self) {
  return "<gpuheap.PinnedBuffer of " + format_size(self.nbytes()) +
         (self.freed() ? " (freed)>" : " at " + format_address(self.address()) + ">");
}

}  // namespace

void bind_pinned(nb::module_& module) {
  nb::class_<PinnedBuffer>(module, "PinnedBuffer", "Pinned host memory, with the buffer protocol.",
                           nb::is_weak_referenceable(), nb::type_slots(kBufferSlots.data()))
      .def_prop_ro("ptr", &PinnedBuffer::address)
      .def_prop_ro("nbytes", &PinnedBuffer::nbytes)
      .def_prop_ro("freed", &PinnedBuffer::freed)
      .def("keep_for", &PinnedBuffer::keep_for, "stream"_a.none(),
           "Keep the block from reuse until the work that `stream` has now is done.")
      .def("free", &PinnedBuffer::free, "Free the block once no array or transfer uses it.")
      .def("__len__", &PinnedBuffer::nbytes)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](PinnedBuffer& self, const nb::args& /*exception*/) { self.free(); })
      .def("__repr__", &describe);

  module.def("alloc_pinned", &allocate, "nbytes"_a.none(), nb::kw_only(), "driver"_a = nb::none(),
             "Allocate host memory that a device copies from and to at full speed.");
  module.def("pinned_stats", &stats_of<&Runtime::pinned_heap>, "driver"_a.none());
  module.def("staging_stats", &stats_of<&Runtime::staging_heap>, "driver"_a.none());
  module.def(
      "trim_pinned",
      [](nb::handle driver) {
        drop_finished_sources();
        runtime().pinned_heap(driver_or_default(driver)).trim();
        runtime().staging_heap(driver_or_default(driver)).trim();
      },
      nb::kw_only(), "driver"_a = nb::none(),
      "Give back idle pinned memory, that for staging too. It may wait for every stream.");
}

}  // namespace gpuheap::bindings
