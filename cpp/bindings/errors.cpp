#include "base/error.hpp"
#include "bindings/bindings.hpp"

namespace gpuheap::bindings {
namespace {

// The type is looked up once and kept for good: nothing can be imported during shutdown.
template <class Thrown>
void translate_to(const char* name) {
  nb::object type = nb::module_::import_("gpuheap.errors").attr(name);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Thrown& error) {
          PyErr_SetString(static_cast<PyObject*>(type), error.what());
        }
      },
      type.release().ptr());
}

}  // namespace

// The latest is tried first.
void bind_errors() {
  translate_to<Error>("Error");
  translate_to<OutOfMemory>("OutOfMemoryError");
  translate_to<InvalidArgument>("InvalidArgumentError");
}

}  // namespace gpuheap::bindings
