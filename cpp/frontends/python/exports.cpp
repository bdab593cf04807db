// What views.py needs to hand memory to another library, and sharing.py to another process.

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "frontends/python/allocation.hpp"
#include "frontends/python/arguments.hpp"
#include "transfer/ordering.hpp"
#include "transfer/page_server.hpp"

namespace gpuheap::bindings {
namespace {

// A function that a stream runs is in that stream's order already, and could not wait.
void lend_to_this_thread(const Claim& claim) {
  claim->require_usable();
  if (HostFunction::running()) return;
  HostFunction::check_none_is_stranded();
  const StreamHandle stream = claim->reachable_stream();
  const Waiting waiting;
  synchronize(claim->driver(), stream);
}

void lend_to(const Claim& claim, nb::handle stream) {
  claim->require_usable();
  claim->lend_to(to_stream(claim->driver(), stream, claim->stream()));
}

StreamHandle lend_to_any_stream(const Claim& claim) {
  claim->require_usable();
  claim->used_on(kAnyStream);
  return std::max(claim->reachable_stream(), kLegacyStream);
}

// Strides count elements. The result keeps the claim, and makes DLPack capsules of either version.
nb::ndarray<nb::array_api> as_tensor(nb::handle self, Address address,
                                     const std::vector<std::size_t>& shape,
                                     const std::vector<std::int64_t>& strides, std::uint8_t code,
                                     std::uint8_t bits) {
  const Driver& driver = nb::cast<const Claim&>(self)->driver();
  const bool on_gpu = kind_of(driver) == DriverKind::Cuda;
  return {pointer_to(address),
          shape.size(),
          shape.data(),
          self,
          strides.data(),
          {code, bits, 1},
          on_gpu ? nb::device::cuda::value : nb::device::cpu::value,
          on_gpu ? driver.device() : 0};
}

}  // namespace

void bind_exports(nb::module_& module) {
  nb::class_<Claim>(module, "Claim", nb::type_slots(collector_slots<Claim>().data()))
      .def_prop_ro("driver", [](const Claim& self) { return self->driver().name(); })
      .def("lend_to_this_thread", &lend_to_this_thread)
      .def("lend_to", &lend_to, "stream"_a.none())
      .def("lend_to_any_stream", &lend_to_any_stream)
      .def("as_tensor", &as_tensor);
  module.def("serve_pages_of", [](const HeapHandle& heap) {
    const Waiting waiting;  // For an answer that is under way.
    PageServer& server = PageServer::get();
    server.add(address_of(heap.heap.get()), heap.heap);
    return std::vector{server.identity().socket_name(), server.identity().secret_text()};
  });
}

}  // namespace gpuheap::bindings
