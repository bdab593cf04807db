"""Serving every ring that appears in a folder."""

import contextlib
import itertools
import os
import socket
import sys
import time
from pathlib import Path
from typing import NamedTuple

import gpuheap
from gpuheap.output_kinds import TRACE
from gpuheap.outputs import first_free, is_foreign, marked, numbered
from gpuheap.trace.schema import Header, Op
from gpuheap.trace.writing.batches import Batcher
from gpuheap.trace.writing.ring import Ring, end_row
from gpuheap.trace.writing.trace_file import TraceFile

_MOST_ROWS_A_BATCH = 2**16
_LONGEST_DELAY = 0.25  # In seconds. A batch costs 2 KB however few its rows, so they gather.
_BYTES_OF_CAP_A_ROW = 128  # A batch must be a small part of a capped trace, being dropped whole.


class Orders(NamedTuple):
    folder: str
    path: str  # The other processes' paths are made from it.
    main_path: str
    max_size: int | None
    observed: bool
    starter: int  # The process that started this one.
    records_starter: bool  # Else the starter's child is the main process.
    origin_ns: int
    started: float


class Service:
    def __init__(self, orders: Orders) -> None:
        self.written: list[str] = []
        self.problems: list[str] = []
        self._orders = orders
        self._main = Path(orders.main_path)
        self._main_is_written = False
        self._recordings: dict[Path, _Recording] = {}
        self._header = Header(gpuheap.__version__, started=orders.started, observed=orders.observed)

    def serve(self, *, last_time: bool = False) -> bool:
        """Write what is due, and return whether more is waiting already."""
        for path in sorted(set(Path(self._orders.folder).glob("*.ring")) - set(self._recordings)):
            self._begin(path)
        for path, recording in list(self._recordings.items()):
            # Asked first, so that no last row can come in between.
            ends = last_time or not recording.ring.process_lives()
            try:
                ends = recording.write(everything=ends) or ends
            except OSError as error:
                self._give_up(recording.file.path, error)
                ends = True
            if ends:
                self._recordings.pop(path).close()
        return any(recording.has_a_full_batch() for recording in self._recordings.values())

    def finish(self) -> None:
        self.serve(last_time=True)
        if not self._main_is_written and not self.problems:
            header = self._header._replace(host=socket.gethostname())
            if file := self._open(self._path_of_main(), header):
                with contextlib.suppress(OSError):  # It only tells that nothing was killed.
                    for batch in Batcher(self._orders.origin_ns).batches(end_row()):
                        file.write(batch)
                file.close()

    def _begin(self, path: Path) -> None:
        ring = Ring(path)
        header = self._header._replace(
            host=ring.host, pid=ring.pid, rank=ring.rank, command=ring.command
        )
        if file := self._open(self._path_for(ring), header):
            self._recordings[path] = _Recording(ring, file, self._orders)
        else:
            ring.close()

    def _path_for(self, ring: Ring) -> Path:
        orders, base, main = self._orders, Path(self._orders.path), str(self._main)
        is_main = orders.starter == (ring.pid if orders.records_starter else ring.parent_pid)
        if is_main and not self._main_is_written:
            return self._path_of_main()
        rank = "" if ring.rank is None else f".rank{ring.rank}"
        # Numbers follow, since ids are reused, and kept over an exec.
        by_pid = numbered(base, f"{rank}.pid{ring.pid}")
        paths = itertools.chain([marked(base, rank)] * bool(rank), by_pid)
        return first_free(paths, TRACE, used=[main, *self.written])

    def _path_of_main(self) -> Path:
        self._main_is_written = True
        if not is_foreign(self._main, TRACE):
            return self._main
        path = first_free(numbered(self._main), TRACE)
        self._complain(
            f"Something else has written {str(self._main)!r}, so the trace is in {str(path)!r}."
        )
        return path

    def _open(self, path: Path, header: Header) -> TraceFile | None:
        try:
            file = TraceFile(path, header, self._orders.max_size)
        except OSError as error:
            self._give_up(path, error)
            return None
        self.written.append(str(path))
        return file

    def _give_up(self, path: Path, error: OSError) -> None:
        cause = os.strerror(error.errno) if error.errno else str(error)
        self._complain(
            f"The recording to {str(path)!r} stopped early: {cause}. The program goes on."
        )

    def _complain(self, problem: str) -> None:
        self.problems.append(problem)
        with contextlib.suppress(OSError):  # It may be on the same disk.
            print(f"gpuheap: {problem}", file=sys.stderr, flush=True)


class _Recording:
    def __init__(self, ring: Ring, file: TraceFile, orders: Orders) -> None:
        self.ring = ring
        self.file = file
        self._batcher = Batcher(orders.origin_ns)
        self._rows_a_batch = _MOST_ROWS_A_BATCH
        if orders.max_size is not None:
            self._rows_a_batch = min(self._rows_a_batch, orders.max_size // _BYTES_OF_CAP_A_ROW)
        self._due = 0.0

    def has_a_full_batch(self) -> bool:
        return self.ring.waiting() >= self._rows_a_batch

    def write(self, everything: bool) -> bool:
        """Return whether the recording has ended."""
        if not (everything or self.has_a_full_batch() or time.monotonic() >= self._due):
            return False
        self._due = time.monotonic() + _LONGEST_DELAY
        left = self.ring.waiting()  # A job that is quicker than the writer must not keep it here.
        while left > 0:
            rows = self.ring.take(min(left, self._rows_a_batch))
            left -= len(rows)
            for batch in self._batcher.batches(rows):
                self.file.write(batch)
            if rows["op"][-1] == Op.END:
                return True
        return False

    def close(self) -> None:
        self.ring.close()
        self.file.close()
