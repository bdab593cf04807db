"""One trace on its way to the disk."""

import contextlib
import fcntl
import io
import math
import os
import stat
import threading
from collections.abc import Generator
from pathlib import Path

import pyarrow

from gpuheap import _outputs
from gpuheap._recording.writer.capping import DroppedStart
from gpuheap._recording.writer.stacks import Stacks
from gpuheap._recording.writer.stream import Stream
from gpuheap._recording.writer.successor import Successor
from gpuheap.trace.schema import Header

# A rewrite drops old events. These are shares of the room that the live blocks leave under the cap:
# how full it is when a rewrite begins, how much the rewrite keeps, and how much may be added before
# the rewrite must have read the whole file.
_REWRITE_FROM, _SHARE_KEPT, _SHARE_MEANWHILE = 0.75, 0.4, 0.1
# Live blocks that need more of the cap than this raise it, or each batch would take a rewrite.
_LARGEST_SHARE_LIVE = 0.8

# A gradual rewrite holds two more descriptors, so only a few run at a time. The others are done at
# once.
_gradual_rewrites = threading.Semaphore(4)


class TraceFile:
    """At any moment the file is a whole trace, except for the batch that is being written.

    Raises OSError if the disk is full, and leaves the batches before that.
    """

    def __init__(self, path: Path, header: Header, stacks: Stacks, max_size: int | None) -> None:
        self.path = path
        self._stacks = stacks
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(_outputs.open_trace(path))
            self._stream = Stream(file, header, stacks)
            on_failure.pop_all()
        self._max_size = max_size if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else None
        self._live_size = 0  # The bytes that the live blocks took in the last rewrite.
        self._rewrite: Generator[int, None, None] | None = None
        self._read = self._may_read = 0.0

    def lock(self) -> None:
        _lock(self._stream.file)

    def write(self, events: pyarrow.RecordBatch) -> None:
        before = self._stream.size
        self._stream.write([events])
        if self._max_size is None:
            return
        added, room = self._stream.size - before, self._limit() - self._live_size
        if self._rewrite is None and self._stream.size > self._live_size + _REWRITE_FROM * room:
            self._begin_rewrite(_SHARE_KEPT * room)
        self._advance_rewrite(added * self._limit() / (_SHARE_MEANWHILE * room))
        # The pace above rests on estimates, so the cap itself is enforced here.
        if self._stream.size > self._limit():
            self._advance_rewrite(math.inf)
        if self._stream.size > self._limit():
            self._begin_rewrite(bytes_to_keep=0)
            self._advance_rewrite(math.inf)

    def close(self, stopped: str | None = None) -> None:
        """`stopped` is why the trace ends before its process does."""
        if self._rewrite is not None:
            self._rewrite.close()
        self._stream.close(stopped)

    def _limit(self) -> float:
        return max(self._max_size or math.inf, self._live_size / _LARGEST_SHARE_LIVE)

    def _begin_rewrite(self, bytes_to_keep: float) -> None:
        self._rewrite = self._drop_events_before(self._stream.size - bytes_to_keep)
        self._read = self._may_read = 0

    def _advance_rewrite(self, nbytes: float) -> None:
        self._may_read += nbytes
        while self._rewrite is not None and self._read < self._may_read:
            try:
                self._read = next(self._rewrite)
            except StopIteration:
                self._rewrite = None

    def _drop_events_before(self, cut: float) -> Generator[int, None, None]:
        """Rewrite the file in pieces, so that the job does not stall. Yield how far it has read."""
        old, start = self._stream, DroppedStart(self._stream.header)
        with contextlib.ExitStack() as cleanup:
            if gradual := _gradual_rewrites.acquire(blocking=False):
                cleanup.callback(_gradual_rewrites.release)
            batches = cleanup.enter_context(contextlib.closing(old.read_back()))
            for events, offset in batches:
                start.add(events)
                if offset >= cut:
                    break
                if gradual:
                    yield offset
            successor = cleanup.enter_context(contextlib.closing(Successor(old.file, self.path)))
            _lock(successor.file)
            new = Stream(successor.file, start.header, self._stacks)
            new.write(start.remains())
            live_size = new.size
            for events, offset in batches:
                new.write([events])
                if gradual:
                    yield offset
            new.file = successor.take_over()
            self._stream, self._live_size = new, live_size


def _lock(file: io.FileIO) -> None:
    with contextlib.suppress(OSError):  # The lock keeps other recordings away, where locks exist.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
