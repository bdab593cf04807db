"""Open a trace of any format."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from operator import length_hint
from typing import NamedTuple

from gpuheap.trace import event_table, lifetime_table
from gpuheap.trace.events import Event, TraceError
from gpuheap.trace.files import is_recording, open_file, share_read
from gpuheap.trace.lines import read_lines
from gpuheap.trace.table import find_header, read_rows


class Trace(NamedTuple):
    events: Iterator[Event]
    share_done: Callable[[], float | None]
    """How much of `events` is consumed, from 0 to 1. None for a pipe, whose length is unknown."""
    problem: Callable[[], str | None] = lambda: None
    """Call it after the last event. It says why the trace ended early, or returns None."""


def read_events(path: str | os.PathLike[str]) -> Iterator[Event]:
    """Yield a trace's events. Raises TraceError, with the file and line, on reaching a bad row."""
    with open_trace(path) as trace:
        yield from trace.events


@contextmanager
def open_trace(path: str | os.PathLike[str]) -> Iterator[Trace]:
    """Like `read_events`, but checks the header at once and can tell its progress."""
    try:
        if is_recording(path):
            # These modules import Arrow, which a table does not need.
            from gpuheap.trace.recorded_events import events_of
            from gpuheap.trace.recording import Recording

            with Recording(path) as recording:
                yield Trace(events_of(recording), recording.share_done, lambda: recording.problem)
            return
        with open_file(path) as file, closing(read_lines(file)) as lines:
            header = find_header(lines, [event_table.COLUMNS, lifetime_table.COLUMNS])
            rows = read_rows(lines, header)
            if header.columns == event_table.COLUMNS:
                yield Trace(event_table.parse(rows), lambda: share_read(file))
            else:
                yield _from_list(lifetime_table.parse(rows))
    except TraceError as error:
        raise TraceError(error.cause, error.line, error.path or os.fspath(path)) from None


def _from_list(events: list[Event]) -> Trace:
    remaining = iter(events)
    return Trace(remaining, lambda: 1 - length_hint(remaining) / max(len(events), 1))
