"""Progress through a long trace, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpuheap._base.console import say
from gpuheap.trace import Event, Trace

_EVENTS_PER_UPDATE = 1024
_SECONDS_BEFORE_FIRST_LINE = 1
_SECONDS_BETWEEN_LINES = 10

Update = Callable[[int, float | None], None]
"""Takes the number of events played, and their share of the trace if that is known."""


@contextmanager
def with_progress(trace: Trace) -> Iterator[Iterator[Event]]:
    """Give the trace's events, showing a bar on a terminal and an occasional line in a log."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    with _bar() if on_terminal else _lines() as update:
        yield _reporting(trace, update)


def _reporting(trace: Trace, update: Update) -> Iterator[Event]:
    for played, event in enumerate(trace.events, start=1):
        yield event
        if played % _EVENTS_PER_UPDATE == 0:
            update(played, trace.share_done())


@contextmanager
def _bar() -> Iterator[Update]:
    # Imported here to keep a tenth of a second off the start of every other command.
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Replaying", total=None)

        def update(played: int, share: float | None) -> None:
            total = None if share is None else 1
            bar.update(task, description=f"{played:,} events", total=total, completed=share)

        yield update


@contextmanager
def _lines() -> Iterator[Update]:
    due = time.monotonic() + _SECONDS_BEFORE_FIRST_LINE

    def update(played: int, share: float | None) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            say(f"Replayed {played:,} events" + ("." if share is None else f" ({share:.0%})."))

    yield update
