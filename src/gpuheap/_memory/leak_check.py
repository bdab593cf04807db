"""Checking a stretch of code for leaks and peaks, with no trace file."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Self

from gpuheap import _core
from gpuheap._base.sizes import Size, format_size, parse_size
from gpuheap._memory.holding_lines import LineTotal, by_line, listed
from gpuheap.errors import LeakError


class BlockTracker:
    """Follows the blocks that any thread allocates inside a `with`, from any heap."""

    def __init__(self) -> None:
        self.left: list[LineTotal] = []
        self.at_peak: list[LineTotal] = []

    def __enter__(self) -> Self:
        self._id = _core.begin_watch()
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        try:
            if failure is None:
                gc.collect()  # What only a cycle holds is no leak.
        finally:
            self.left, self.at_peak = map(by_line, _core.end_watch(self._id))

    def leak_above(self, allowed: int) -> str | None:
        nbytes = sum(holder.nbytes for holder in self.left)
        if nbytes <= allowed:
            return None
        beyond = f", and {format_size(allowed)} is allowed" if allowed else ""
        return f"{format_size(nbytes)} was allocated and not freed{beyond}:\n{listed(self.left)}"

    def peak_above(self, limit: int) -> str | None:
        nbytes = sum(holder.nbytes for holder in self.at_peak)
        if nbytes <= limit:
            return None
        return (
            f"The peak of {format_size(nbytes)} is {format_size(nbytes - limit)} above the limit "
            f"of {format_size(limit)}:\n{listed(self.at_peak)}"
        )


@contextlib.contextmanager
def leak_check(allow: Size = 0) -> Iterator[None]:
    """Raise `LeakError` if more than `allow` of what is allocated inside is still live at the end.

    Python's collector runs first. Code that raises is not checked. It is also a decorator.
    """
    allowed = parse_size(allow)
    with BlockTracker() as tracker:
        yield
    if leak := tracker.leak_above(allowed):
        raise LeakError(leak)
