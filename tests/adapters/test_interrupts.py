"""What a signal's handler raises inside a callback of gpuheap's reaches the program, once."""

import textwrap

import pytest

from support.processes import output_of

SETUP = """
import ctypes, functools, gc, os, signal, sys
import numpy as np, gpuheap
from gpuheap import _core
from gpuheap._memory import shortage

gpuheap.install(limit="8MiB", numpy=True, driver="host")
heap = gpuheap.heap()
ballast = heap.alloc("6MiB")
library = ctypes.CDLL(os.path.join(os.path.dirname(_core.__file__), "libgpuheap.so"))
unsent = [signal.SIGUSR1]

def send(*ignored):
    if unsent:
        signal.raise_signal(unsent.pop())

def sending(function):
    return lambda *arguments: (send(), function(*arguments))[1]

class Garbage:
    def __init__(self):
        self.cycle = self
    __del__ = send

def time_out(number, frame):
    del number, frame
    raise TimeoutError("too slow")

def time_out_once(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    raise TimeoutError("too slow")

gc.set_threshold(10**9)  # Only a shortage runs the collector.
"""

LOOP = """
caught = []
for _ in range(3):
    try:
        try:
            allocate()
        except MemoryError:
            pass
        for _ in range(100):
            pass
    except BaseException as error:
        caught.append(error)
print(caught, sys.unraisablehook is sys.__unraisablehook__)
"""

PLACES = {
    "pressure callback": "heap.on_pressure(send)",
    "finalizer": "Garbage()",
    "explanation": "shortage.explain = sending(shortage.explain)",
    "subscriber": "gpuheap.subscribe(send); allocate = lambda: heap.alloc(1)",
    "saving the text": "_core.replace_run_file = sending(_core.replace_run_file)",
}
CALLERS = {
    "Python": "heap.alloc(4 << 20)",
    "NumPy": "np.empty(4 << 20, 'u1')",
    "C": "library.gpuheapAlloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(4 << 20))",
}
HANDLERS = {
    "signal.default_int_handler": "KeyboardInterrupt()",
    "lambda *ignored: sys.exit(3)": "SystemExit(3)",
    "functools.partial(time_out)": "TimeoutError('too slow')",
    "time_out_once": "TimeoutError('too slow')",
}


def run(*parts):
    return output_of("\n".join([SETUP, *map(textwrap.dedent, parts)]))


def interrupted(place, caller, handler):
    install = f"signal.signal(signal.SIGUSR1, {handler})"
    return run(install, f"allocate = lambda: {CALLERS[caller]}", PLACES[place], LOOP)


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("place", PLACES)
def test_no_place_or_caller_loses_a_timeout(place, caller):
    assert interrupted(place, caller, "time_out") == "[TimeoutError('too slow')] True"


@pytest.mark.parametrize("handler", HANDLERS)
def test_exception_of_any_handler_arrives_as_it_was_raised(handler):
    assert interrupted("explanation", "NumPy", handler) == f"[{HANDLERS[handler]}] True"


def test_interrupt_takes_the_place_of_the_error_that_it_may_have_caused():
    program = """
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        heap.on_pressure(lambda nbytes: (send(), ballast.free()))
        try:
            heap.alloc(4 << 20)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run(program) == "interrupted"


def test_interrupt_in_one_subscriber_costs_the_next_no_event():
    program = """
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        events = []
        gpuheap.subscribe(send), gpuheap.subscribe(events.append)
        try:
            heap.alloc(1)
            for _ in range(100):
                pass
        except KeyboardInterrupt:
            print(*(event.kind for event in events))
    """
    assert run(program) == "alloc free"


def test_failure_of_a_finalizer_still_goes_to_the_programs_hook():
    program = """
        reports = []
        sys.unraisablehook = reports.append
        Garbage.__del__ = lambda self: 1 / 0
        Garbage()
        try:
            heap.alloc(4 << 20)
        except MemoryError:
            print(*(report.exc_type.__name__ for report in reports))
    """
    assert run(program) == "ZeroDivisionError"
