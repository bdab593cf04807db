#include "base/error.hpp"
#include "frontends/python/interrupts.hpp"

namespace gpuheap::bindings {
namespace {

// The type is looked up once and kept for good: nothing can be imported during shutdown.
template <class Thrown>
nb::handle translate_to(const char* name) {
  const nb::handle type = nb::object(nb::module_::import_("gpuheap.errors").attr(name)).release();
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Thrown& error) {
          if (!set_kept_interrupt()) PyErr_SetString(static_cast<PyObject*>(type), error.what());
        }
      },
      type.ptr());
  return type;
}

nb::handle invalid_argument;

}  // namespace

// The latest is tried first.
void bind_errors() {
  translate_to<Error>("Error");
  translate_to<OutOfMemory>("OutOfMemoryError");
  invalid_argument = translate_to<InvalidArgument>("InvalidArgumentError");
}

nb::handle invalid_argument_type() { return invalid_argument; }

}  // namespace gpuheap::bindings
