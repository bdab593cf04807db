"""A child that is forked during another thread's first call must not wait for that thread."""

from pathlib import Path

import pytest

from gpuheap import _core
from support.processes import output_of

EXTENSION = Path(_core.__file__)


@pytest.mark.parametrize("library", [EXTENSION, EXTENSION.with_name("libgpuheap.so")])
def test_library_has_no_guarded_static(library):
    content = library.read_bytes()
    assert b"__cxa_throw\0" in content  # The names of its imports can be seen this way.
    guarded = b"__cxa_guard_acquire\0" in content
    assert not guarded, "Use `static constinit Lazy<T>` from cpp/base/lazy.hpp."


def test_child_can_make_the_call_whose_import_was_under_way():
    program = """
        import os, signal, sys, threading, warnings, gpuheap
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        importing, forking = threading.Event(), threading.Event()

        def stall(event, arguments):
            is_heaps = event == "import" and arguments[0] == "gpuheap._memory.heaps"
            if is_heaps and not importing.is_set():
                importing.set()
                forking.wait()

        sys.addaudithook(stall)
        os.register_at_fork(before=forking.set)
        threading.Thread(target=lambda: gpuheap.heap).start()
        importing.wait()
        if os.fork() == 0:
            signal.alarm(20)
            gpuheap.heap(driver="host").alloc("1MiB")
            os._exit(0)
        print(os.wait()[1])
    """
    assert output_of(program) == "0"
