#include "frontends/python/host_arrays.hpp"

#include <deque>

#include "base/error.hpp"
#include "frontends/python/interrupts.hpp"
#include "pinned/pinned_heap.hpp"

namespace gpuheap::bindings {
namespace {

struct SourceInUse {
  std::shared_ptr<Fence> read;
  nb::object array;
};

// Their library would hand the memory out again the moment the program dropped them.
std::deque<SourceInUse>& sources_in_use = *new std::deque<SourceInUse>;

// In a format of the struct module, what stands between colons is the name of a field.
bool holds_objects(std::string_view format) {
  bool in_name = false;
  return std::ranges::any_of(format, [&](char code) {
    if (code == ':') in_name = !in_name;
    return code == 'O' && !in_name;
  });
}

// One of ctypes' pointers, whose own bytes nobody means to copy.
bool is_pointer(std::string_view format, int dimensions) {
  return dimensions == 0 && (format.starts_with('&') || format.ends_with('P') ||
                             format.ends_with('z') || format.ends_with('Z'));
}

nb::object numpy(const char* function) { return nb::module_::import_("numpy").attr(function); }

}  // namespace

void HostArray::open(nb::handle object) {
  PyBuffer_Release(&view_);
  if (PyObject_CheckBuffer(object.ptr()) == 0) {
    throw InvalidArgument(std::string("The host's side of a copy needs the buffer protocol, as "
                                      "bytes and NumPy arrays have it, and a ") +
                          nb::inst_name(object).c_str() + " lacks it.");
  }
  if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_RECORDS_RO) == 0) return;
  // NumPy has no format for dates and times, and gives their bytes to those who ask for none.
  clear_error_but_keep_interrupt();
  if (nb::bool_(nb::getattr(nb::getattr(object, "dtype", nb::none()), "hasobject", nb::none()))) {
    throw InvalidArgument("The array holds references, which mean nothing on a device.");
  }
  if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_STRIDES) != 0) throw nb::python_error();
}

HostArray::HostArray(nb::handle object, Use use) {
  open(object);
  if (view_.format != nullptr && holds_objects(view_.format)) {
    throw InvalidArgument("The array holds Python objects, which mean nothing on a device.");
  }
  if (view_.format != nullptr && is_pointer(view_.format, view_.ndim)) {
    throw InvalidArgument("A ctypes pointer is no array. Give the array, or an integer address.");
  }
  if (use == Use::Write && view_.readonly != 0) {
    throw InvalidArgument(std::string("The destination, a ") + nb::inst_name(object).c_str() +
                          ", is read-only.");
  }
  if (PyBuffer_IsContiguous(&view_, 'C') != 0) return;
  strided_ = numpy("asarray")(object);
  open(numpy("ascontiguousarray")(strided_));
}

void HostArray::upload_to(const DeviceRows& to, StreamHandle stream) const {
  if (upload(to, address_of(view_.buf), stream) == SourceUse::Continues) {
    std::shared_ptr<Fence> read;
    {
      const Waiting waiting;
      read = fence_or_graph(to.device, stream);
    }
    sources_in_use.push_back({std::move(read), nb::borrow(view_.obj)});
  }
  drop_finished_sources();
}

void HostArray::download_from(const DeviceRows& from, StreamHandle stream) const {
  download(address_of(view_.buf), from, stream);
  if (strided_.is_valid()) numpy("copyto")(strided_, nb::handle(view_.obj));
  drop_finished_sources();
}

void drop_finished_sources() {
  while (!sources_in_use.empty() && !HostFunction::running()) {
    // Out of the queue first, since dropping an array can run any Python.
    SourceInUse oldest = std::move(sources_in_use.front());
    sources_in_use.pop_front();
    bool finished = true;  // A device that cannot be asked reads nothing more.
    ignoring_errors([&] { finished = oldest.read->passed(); });
    // To the back, so that one stalled stream does not keep the sources of the others.
    if (!finished) return sources_in_use.push_back(std::move(oldest));
  }
}

}  // namespace gpuheap::bindings
