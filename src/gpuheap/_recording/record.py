"""Recording what the heaps of a process do."""

import contextlib
import functools
import gc
import os
from collections.abc import Iterator

from gpuheap import _core
from gpuheap._base import exits
from gpuheap._base.settings import RECORDING_VARIABLE
from gpuheap._base.sizes import Size

_folders: set[bytes] = set()  # The folders of the recordings that are under way.


@contextlib.contextmanager
def record(path: str | os.PathLike[str], *, max_size: Size | None = None) -> Iterator[None]:
    """Write a trace of every heap of this process, for `gpuheap report`.

    With `max_size`, old events make way for new ones, and live blocks are always kept. A child
    that is forked inside writes a trace of its own beside this one.
    """
    # It is imported late, since it is slow to import.
    from gpuheap._recording.writer_process import WriterProcess

    with WriterProcess(path, max_size, records="this process") as writer:
        writer.wait_until_ready()
        folder = os.fsencode(writer.folder)
        _hook_python()
        _core.begin_recording(folder)
        _folders.add(folder)
        try:
            yield
        finally:
            _folders.discard(folder)
            _core.end_recording(folder)


@functools.cache
def join_recording_of_run() -> None:
    """Do Python's part for the recording that `gpuheap run -o` has begun, if there is one."""
    if folder := os.environ.get(RECORDING_VARIABLE):
        _hook_python()
        _folders.add(os.fsencode(folder))
        exits.at_exit(_end_all)


@functools.cache
def _hook_python() -> None:
    gc.callbacks.append(_core.note_collection)
    exits.at_exit_of_forked_workers(_end_all)


def _end_all() -> None:
    while _folders:
        _core.end_recording(_folders.pop())
