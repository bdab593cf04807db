// What gpuheap/_memory/pressure.py needs.

#include "heap/pressure.hpp"

#include <bit>

#include "frontends/python/interrupts.hpp"

namespace gpuheap::bindings {
namespace {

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

void bind_pressure(nb::module_& module) {
  module.def("add_pressure_callback", &add_python_callback);
  module.def("take_census", &take_census);
}

}  // namespace gpuheap::bindings
