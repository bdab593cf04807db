#pragma once

// Python runs a signal's handler in whatever Python code comes next, and that may be a callback of
// ours, under a caller that ignores errors or cannot carry them. An *interrupt* is an exception
// that is meant for the program, not for that caller: whatever a signal's handler raises,
// `KeyboardInterrupt` and `SystemExit`. It is kept, and raised once the program runs again.

#include "frontends/python/bindings.hpp"

namespace gpuheap::bindings {

// Like `with_interpreter`, for a body that runs Python code. An interrupt ends the body and is
// kept. Any other exception goes to the caller.
void call_python(const std::function<void()>& body);

// In place of `PyErr_Clear`.
void clear_error_but_keep_interrupt();

// Sets a kept interrupt as the current error, if there is one. A call that is about to fail raises
// that instead, since it may fail only because a callback was cut short.
bool set_kept_interrupt();

void bind_interrupts();

}  // namespace gpuheap::bindings
