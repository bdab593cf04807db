#include "frontends/python/interrupts.hpp"

#include <cxxabi.h>
#include <unistd.h>

#include <csignal>
#include <deque>

namespace gpuheap::bindings {
namespace {

// Before Python 3.14, a thread that asks for the GIL during shutdown is ended by unwinding its
// stack, which aborts the process at the first `noexcept` frame. It sleeps here instead.
void surviving_shutdown(auto body) {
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

// The GIL guards these. Only the main thread runs handlers, so only it has interrupts to keep.
struct Interrupts {
  unsigned long main_thread = 0;
  std::deque<nb::object> kept;
  bool delivery_is_scheduled = false;
};

Interrupts& interrupts = *new Interrupts;
thread_local int calls_under_way = 0;

bool on_main_thread() { return PyThread_get_thread_ident() == interrupts.main_thread; }

nb::object attribute_or_none(nb::handle object, const char* name) {
  return nb::getattr(object, name, nb::none());
}

// The code of the Python function behind a function, method, partial or callable object.
nb::object code_of(nb::handle handler) {
  nb::object function = nb::borrow(handler);
  if (nb::hasattr(function, "func")) function = function.attr("func");
  const nb::object code = attribute_or_none(function, "__code__");
  return code.is_none() ? attribute_or_none(attribute_or_none(function, "__call__"), "__code__")
                        : code;
}

bool is_installed_handler(nb::handle frame) {
  // The public module wraps this one in Python code, in which another handler could run.
  const nb::object handler_of = nb::module_::import_("_signal").attr("getsignal");
  const nb::object code = frame.attr("f_code");
  for (int number = 1; number < NSIG; ++number) {
    const nb::object handler = handler_of(number);
    if (PyCallable_Check(handler.ptr()) != 0 && code_of(handler).is(code)) return true;
  }
  return false;
}

// A handler may have replaced itself before it raised. But it alone is given its caller's frame.
bool was_given_frame(nb::handle frame, nb::handle caller) {
  if (caller.is_none()) return false;
  const nb::object code = frame.attr("f_code");
  const bool has_star = (nb::cast<int>(code.attr("co_flags")) & CO_VARARGS) != 0;
  int arguments = nb::cast<int>(code.attr("co_argcount")) + (has_star ? 1 : 0);
  for (const nb::handle value : frame.attr("f_locals").attr("values")()) {
    if (arguments-- == 0) break;
    const bool is_star_arguments = PyTuple_Check(value.ptr()) && nb::len(value) == 2;
    if ((is_star_arguments ? nb::handle(PyTuple_GET_ITEM(value.ptr(), 1)) : value).is(caller)) {
      return true;
    }
  }
  return false;
}

bool is_interrupt(nb::handle error) {
  if (PyErr_GivenExceptionMatches(error.ptr(), PyExc_KeyboardInterrupt) != 0) return true;
  if (!on_main_thread() || PyExceptionInstance_Check(error.ptr()) == 0) return false;
  if (PyErr_GivenExceptionMatches(error.ptr(), PyExc_SystemExit) != 0) return true;
  for (nb::object entry = error.attr("__traceback__"); !entry.is_none();
       entry = entry.attr("tb_next")) {
    const nb::object frame = entry.attr("tb_frame");
    if (is_installed_handler(frame) || was_given_frame(frame, frame.attr("f_back"))) return true;
  }
  return false;
}

void schedule_delivery();

// Python calls this between two instructions of the main thread, as it does a signal's handler.
int deliver(void* /*unused*/) {
  interrupts.delivery_is_scheduled = false;
  return set_kept_interrupt() ? -1 : 0;
}

// If Python's queue is full, the end of the next callback tries again.
void schedule_delivery() {
  if (interrupts.kept.empty() || interrupts.delivery_is_scheduled) return;
  interrupts.delivery_is_scheduled = Py_AddPendingCall(deliver, nullptr) == 0;
}

void keep(nb::handle interrupt) {
  if (on_main_thread()) {
    interrupts.kept.push_back(nb::borrow(interrupt));
    schedule_delivery();
  } else {
    PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), interrupt.type().ptr());
  }
}

bool keep_if_interrupt(nb::handle error) {
  const bool interrupt = is_interrupt(error);
  if (interrupt) keep(error);
  return interrupt;
}

// Python sends to `sys.unraisablehook` what is raised inside a finalizer, and a callback that frees
// or collects runs many of those. This stands in for the hook during a callback.
PyObject* filter_unraisable(PyObject* displaced_hook, PyObject* report) {
  try {
    if (keep_if_interrupt(nb::object(nb::handle(report).attr("exc_value")))) Py_RETURN_NONE;
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
  return PyObject_CallOneArg(displaced_hook, report);
}

PyMethodDef unraisable_filter{"keep_interrupts", filter_unraisable, METH_O, nullptr};
constexpr const char* kHookName = "unraisablehook";

// It is ended by hand: at shutdown a thread may be unwound out of a call without the GIL.
class Callback {
 public:
  Callback() {
    PyErr_Fetch(&type_, &value_, &traceback_);  // Blocks are freed while exceptions unwind.
    if (++calls_under_way > 1 || !on_main_thread()) return;
    // Most signals have come while native code ran. Handled now, they cut no callback short.
    if (PyErr_CheckSignals() != 0) keep(nb::python_error().value());
    PyObject* hook = PySys_GetObject(kHookName);
    if (hook == nullptr || hook == Py_None) return;
    filter_ = PyCFunction_New(&unraisable_filter, hook);
    if (filter_ != nullptr) PySys_SetObject(kHookName, filter_);
  }

  void end() {
    // The program may have set a hook of its own meanwhile.
    if (filter_ != nullptr && PySys_GetObject(kHookName) == filter_) {
      PySys_SetObject(kHookName, PyCFunction_GetSelf(filter_));
    }
    Py_XDECREF(filter_);
    if (--calls_under_way == 0 && on_main_thread()) schedule_delivery();
    PyErr_Restore(type_, value_, traceback_);
  }

 private:
  PyObject* type_ = nullptr;
  PyObject* value_ = nullptr;
  PyObject* traceback_ = nullptr;
  PyObject* filter_ = nullptr;
};

// The thread that forks becomes the main one, and the parent's signals are not the child's.
void restart_in_child() {
  interrupts.main_thread = PyThread_get_thread_ident();
  new (&interrupts.kept) std::deque<nb::object>;  // Dropping the old ones could run Python code.
}

}  // namespace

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

void call_python(const std::function<void()>& body) {
  with_interpreter([&] {
    Callback callback;
    try {
      try {
        body();
      } catch (const nb::python_error& error) {
        if (!keep_if_interrupt(error.value())) throw;
      }
    } catch (const std::exception&) {
      callback.end();
      throw;
    }
    callback.end();
  });
}

void clear_error_but_keep_interrupt() {
  if (PyErr_Occurred() != nullptr) keep_if_interrupt(nb::python_error().value());
}

bool set_kept_interrupt() {
  if (interrupts.kept.empty() || calls_under_way > 0 || !on_main_thread()) return false;
  const nb::object interrupt = std::move(interrupts.kept.front());
  interrupts.kept.pop_front();
  schedule_delivery();
  PyErr_SetObject(interrupt.type().ptr(), interrupt.ptr());
  return true;
}

void bind_interrupts() {
  static constexpr InterpreterLock kGil{release, reacquire, [] { return Py_IsInitialized() == 0; }};
  set_interpreter_lock(&kGil);
  // Python has no C call that names the main thread, but only that thread runs pending calls.
  Py_AddPendingCall(
      [](void*) {
        interrupts.main_thread = PyThread_get_thread_ident();
        return 0;
      },
      nullptr);
  runtime().forks().add({.in_child = restart_in_child});
}

}  // namespace gpuheap::bindings
