#include "base/error.hpp"
#include "bindings/bindings.hpp"

namespace gpuheap::bindings {
namespace {

void raise(const char* type, const std::exception& error) {
  PyErr_SetString(nb::module_::import_("gpuheap.errors").attr(type).ptr(), error.what());
}

}  // namespace

void bind_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const OutOfMemory& error) {
      raise("OutOfMemoryError", error);
    } catch (const InvalidArgument& error) {
      raise("InvalidArgumentError", error);
    } catch (const Error& error) {
      raise("Error", error);
    }
  });
}

}  // namespace gpuheap::bindings
