"""Progress through a long trace, on standard error."""

import sys
import time
from collections.abc import Generator
from contextlib import AbstractContextManager, closing

from gpuheap._base.console import say
from gpuheap.trace import Event, Trace

_EVENTS_PER_UPDATE = 1024
_SECONDS_BEFORE_FIRST_LINE = 1
_SECONDS_BETWEEN_LINES = 10

Events = Generator[Event, None, None]


def with_progress(trace: Trace) -> AbstractContextManager[Events]:
    """Give the trace's events, showing a bar on a terminal and an occasional line in a log."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return closing(_with_bar(trace) if on_terminal else _with_lines(trace))


def _with_bar(trace: Trace) -> Events:
    # Imported here to keep a tenth of a second off the start of every other command.
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Replaying", total=None)
        for played, event in enumerate(trace.events, start=1):
            yield event
            if played % _EVENTS_PER_UPDATE == 0:
                share = trace.share_done()
                total = None if share is None else 1
                bar.update(task, description=f"{played:,} events", total=total, completed=share)


def _with_lines(trace: Trace) -> Events:
    due = time.monotonic() + _SECONDS_BEFORE_FIRST_LINE
    for played, event in enumerate(trace.events, start=1):
        yield event
        if played % _EVENTS_PER_UPDATE == 0 and time.monotonic() >= due:
            due, share = time.monotonic() + _SECONDS_BETWEEN_LINES, trace.share_done()
            say(f"Replayed {played:,} events" + ("." if share is None else f" ({share:.0%})."))
