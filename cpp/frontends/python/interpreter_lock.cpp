// Taking and dropping the GIL, also while the interpreter shuts down.

#include <cxxabi.h>
#include <unistd.h>

#include "frontends/python/bindings.hpp"

namespace gpuheap::bindings {
namespace {

// Before Python 3.14, a thread that asks for the GIL during shutdown is ended by unwinding its
// stack, which aborts the process at the first `noexcept` frame. It sleeps here instead.
template <class Body>
void surviving_shutdown(Body body) {
  try {
    body();
  } catch (abi::__forced_unwind&) {  // NOLINT(misc-throw-by-value-catch-by-reference)
    for (;;) pause();
  }
}

void* release() {
  return Py_IsInitialized() != 0 && PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr;
}

void reacquire(void* thread) {
  surviving_shutdown([&] { PyEval_RestoreThread(static_cast<PyThreadState*>(thread)); });
}

}  // namespace

void bind_interpreter_lock() {
  static constexpr InterpreterLock kGil{release, reacquire, [] { return Py_IsInitialized() == 0; }};
  set_interpreter_lock(&kGil);
}

void with_interpreter(const std::function<void()>& body) {
  if (Py_IsInitialized() == 0) return;
  // No guard object: unwinding at shutdown must not release a GIL that the thread never got.
  surviving_shutdown([&] {
    const PyGILState_STATE state = PyGILState_Ensure();
    try {
      body();
    } catch (const std::exception&) {
      PyGILState_Release(state);
      throw;
    }
    PyGILState_Release(state);
  });
}

}  // namespace gpuheap::bindings
