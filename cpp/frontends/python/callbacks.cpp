// The Python functions that a heap calls: see subscriptions.py and pressure.py in gpuheap/_memory.

#include <bit>

#include "frontends/python/interrupts.hpp"
#include "heap/pressure.hpp"
#include "record/events.hpp"

namespace gpuheap::bindings {
namespace {

constexpr std::array kKinds{"alloc", "free", "copy", "fill", "alloc_pinned", "free_pinned"};
constexpr std::array<const char*, 4> kDirections{nullptr, "to_device", "to_host", "on_device"};

template <class Value>
nb::object none_if(Value absent, Value value) {
  return value == absent ? nb::none() : nb::cast(value);
}

// In the order of `MemoryEvent` in gpuheap/_memory/subscriptions.py.
nb::tuple fields_of(const Event& event) {
  const char* direction = kDirections.at(static_cast<std::size_t>(event.direction));
  return nb::make_tuple(
      kKinds.at(static_cast<std::size_t>(event.kind)), event.address, event.nbytes,
      none_if(-1, event.device), event.stream, none_if<const char*>(nullptr, event.library),
      none_if<const char*>(nullptr, direction), none_if(Address{0}, event.other_end));
}

// The call has happened, and must not seem to fail.
void deliver(PyObject* function, const Event& event) {
  try {
    call_python([&] {
      // No guard objects: at shutdown a thread may be unwound out of the call without the GIL.
      PyObject* fields = fields_of(event).release().ptr();
      PyObject* result = PyObject_CallObject(function, fields);
      Py_DECREF(fields);
      if (result == nullptr) throw nb::python_error();
      Py_DECREF(result);
    });
  } catch (nb::python_error& error) {
    call_python([&] { error.discard_as_unraisable(function); });
  }
}

SubscriptionId subscribe_callable(nb::handle function) {
  // The last thread to use it drops it, and may not hold the GIL.
  const std::shared_ptr<PyObject> held(function.inc_ref().ptr(), [](PyObject* object) {
    with_interpreter([&] { Py_DECREF(object); });
  });
  return subscribe([held](const Event& event) { deliver(held.get(), event); });
}

void add_python_callback(nb::handle callback) {
  callback.inc_ref();  // For the life of the process.
  add_pressure_callback([=](Heap& heap, std::size_t nbytes) {
    call_python([&] { callback(address_of(&heap), nbytes); });
  });
}

// A digest of the types and reference counts of all that the collector tracks, in any order. No
// other thread may run while the list holds these objects, some of which are still being built.
std::uint64_t take_census() {
  constexpr std::uint64_t kScatter = 0x9E3779B97F4A7C15;
  const auto objects = nb::borrow<nb::list>(nb::module_::import_("gc").attr("get_objects")());
  std::uint64_t digest = 0;
  for (const nb::handle object : objects) {
    const std::uint64_t entry =
        (address_of(object.type().ptr()) * kScatter + Py_REFCNT(object.ptr())) * kScatter;
    digest += (entry ^ std::rotr(entry, 29)) * kScatter;
  }
  return digest;
}

}  // namespace

void bind_callbacks(nb::module_& module) {
  module.def("add_pressure_callback", &add_python_callback);
  module.def("take_census", &take_census);
  module.def("subscribe", &subscribe_callable);
  module.def("unsubscribe", [](SubscriptionId id) { unsubscribe(id, RunningCalls::Leave); });
}

}  // namespace gpuheap::bindings
