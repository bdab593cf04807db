#include "bindings/bindings.hpp"

NB_MODULE(_core, module) {
  using namespace gpuheap::bindings;  // NOLINT(google-build-using-namespace)
  // Buffers in module globals and daemon threads outlive the module, and that is no fault.
  nb::set_leak_warnings(false);
  bind_errors();
  bind_interpreter_lock();
  bind_drivers(module);
  bind_streams(module);
  bind_heaps(module);
}
