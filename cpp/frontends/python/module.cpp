#include "frontends/python/bindings.hpp"
#include "frontends/python/interrupts.hpp"
#include "frontends/python/libraries.hpp"

NB_MODULE(_core, module) {
  using namespace gpuheap::bindings;  // NOLINT(google-build-using-namespace)
  // Buffers in module globals and daemon threads outlive the module, and that is no fault.
  nb::set_leak_warnings(false);
  bind_errors();
  bind_interpreter_lock();
  bind_interrupts();
  bind_drivers(module);
  bind_streams(module);
  bind_heaps(module);
  bind_pressure(module);
  bind_exports(module);
  bind_pinned(module);
  bind_pointers(module);
  bind_subscriptions(module);
  bind_journal(module);
  bind_python_stacks();
  bind_arenas(module);
  bind_checker(module);
  bind_libraries(module);
}
