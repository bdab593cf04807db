"""Lifetime tables: one row a block, live from `lower` up to but not including `upper`."""

from collections.abc import Iterable
from operator import attrgetter, itemgetter
from typing import NamedTuple

from gpuheap.trace.cells import read_integer, read_size, read_text
from gpuheap.trace.events import DEFAULT_STREAM, Event, TraceError
from gpuheap.trace.table import Row

COLUMNS = ("id", "lower", "upper", "size")
# Rows come in any order, so the whole table is sorted in memory.
MOST_BLOCKS = 2_000_000

_NAMES_OF_TOTALS = {"total", "totals", "grand total"}


class _Lifetime(NamedTuple):
    lower: int
    upper: int
    nbytes: int
    line: int


def parse(rows: Iterable[Row]) -> list[Event]:
    """Return the events in order of time. At equal times frees come first, then file order."""
    allocations: list[tuple[int, Event]] = []
    frees: list[tuple[int, Event]] = []
    lifetimes = sorted(_read_lifetimes(rows), key=attrgetter("lower"))
    for block, (lower, upper, nbytes, line) in enumerate(lifetimes):
        allocations.append((lower, Event("alloc", block, nbytes, DEFAULT_STREAM, line)))
        frees.append((upper, Event("free", block, nbytes, DEFAULT_STREAM, line)))
    return [event for _, event in sorted(frees + allocations, key=itemgetter(0))]


def _read_lifetimes(rows: Iterable[Row]) -> Iterable[_Lifetime]:
    lifetimes: dict[str, _Lifetime] = {}
    for line, (id_cell, lower_cell, upper_cell, size) in rows:
        name = read_text(id_cell, "id", line)
        if name.lower().rstrip(":") in _NAMES_OF_TOTALS:
            raise TraceError(f"{name!r} looks like a row of totals. Remove or rename it.", line)
        lower = read_integer(lower_cell, "lower", line)
        upper = read_integer(upper_cell, "upper", line)
        if upper <= lower:
            raise TraceError(
                f"The block never lives: upper ({upper}) must be above lower ({lower}).", line
            )
        if name in lifetimes:
            raise TraceError(f"The id {name!r} is taken by line {lifetimes[name].line}.", line)
        if len(lifetimes) == MOST_BLOCKS:
            raise TraceError(
                f"The table has over {MOST_BLOCKS:,} blocks. Write it as an event trace, which "
                "may have any length.",
                line,
            )
        lifetimes[name] = _Lifetime(lower, upper, read_size(size, "size", line), line)
    return lifetimes.values()
