"""What the native checker has seen, read from the rows that cpp/check/evidence.hpp writes.

Every field ends in a zero byte, so no text needs escaping. The rows and their parts are:

    "coverage", the fields of `Coverage`
    "tally", driver, number, what, sure, blocks and call sites, "end", the last six of `Tally`
    a block:     "block" or "other", the first six of `Block`, the stacks of its allocation and free
    a call site: "culprit", "earlier" or "suspect", kind, whether it has a symbol, symbol, stack
    a stack:     "frame", file, line and function for each call, innermost first, and then "end"
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuheap import _core
from gpuheap._analysis.calls import Site
from gpuheap._base.blaming import innermost_own
from gpuheap._base.frames import Frame, read_stack
from gpuheap._checking.callers import Caller, caller_of, is_workspace

# In the order of `Work::Kind` in cpp/record/work_observer.hpp.
_WORK_KINDS = "kernel", "function", "graph", "upload", "download", "copy", "fill", "call", "flag"


class Block(NamedTuple):
    serial: int
    begin: int
    end: int
    room_begin: int  # With its red zones.
    room_end: int
    library: str
    allocated_at: Site | None
    freed_at: Site | None
    caller: Caller = Caller.UNKNOWN
    is_workspace: bool = False

    @property
    def nbytes(self) -> int:
        return self.end - self.begin


class CallSite(NamedTuple):
    """One kind of work from one place in the program."""

    kind: str  # One of `_WORK_KINDS`.
    name: str | None
    symbol: str | None
    site: Site | None
    caller: Caller = Caller.UNKNOWN


class Tally(NamedTuple):
    """Sightings that differ only in their block. The first one is the example."""

    key: tuple[int, int]  # The driver's number, and the tally's.
    what: str
    block: Block | None
    other_blocks: tuple[Block, ...]
    culprit: CallSite | None
    earlier: CallSite | None
    suspects: tuple[CallSite, ...]
    sure: bool
    begin: int
    end: int
    sightings: int
    blocks: int
    total_bytes: int
    nanoseconds: int


class Coverage(NamedTuple):
    driver: int
    blocks: int
    unchecked_blocks: int
    unguarded_blocks: int
    untrappable_blocks: int
    watched_work: int
    finished: bool
    left_work_behind: bool
    met_managed_memory: bool
    met_other_memory: bool
    met_opaque_work: bool
    fell_behind: bool
    stopped_by: str


class Evidence(NamedTuple):
    """Of one process."""

    tallies: list[Tally]
    coverage: list[Coverage]


def parse(rows: bytes) -> Evidence:
    """A later row about the same thing has the newer counts."""
    tallies, coverage = {}, {}
    fields = iter(rows.decode(errors="surrogateescape").split("\0")[:-1])
    for kind in fields:
        # A row may be cut short, if its process was killed or the disk was full.
        with contextlib.suppress(StopIteration, ValueError, IndexError):
            if kind == "tally":
                tally = _tally(fields)
                tallies[tally.key] = tally
            elif kind == "coverage":
                counts, flags = _numbers(fields, 6), map(bool, _numbers(fields, 6))
                coverage[counts[0]] = Coverage._make([*counts, *flags, next(fields)])
    return Evidence(list(tallies.values()), list(coverage.values()))


def _numbers(fields: Iterator[str], count: int) -> list[int]:
    return [int(next(fields)) for _ in range(count)]


def _tally(fields: Iterator[str]) -> Tally:
    driver, number = _numbers(fields, 2)
    what, sure = next(fields), next(fields) == "1"
    parts = defaultdict[str, list[Any]](list)
    while (role := next(fields)) != "end":
        parts[role].append(_block(fields) if role in ("block", "other") else _call_site(fields))
    block, culprit, earlier = (
        next(iter(parts[role]), None) for role in ("block", "culprit", "earlier")
    )
    others, suspects = tuple(parts["other"]), tuple(dict.fromkeys(parts["suspect"]))
    example = what, block, others, culprit, earlier, suspects, sure
    return Tally._make([(driver, number), *example, *_numbers(fields, 6)])


def _block(fields: Iterator[str]) -> Block:
    head = *_numbers(fields, 5), next(fields)
    allocation, free = read_stack(fields), read_stack(fields)
    origin = caller_of(allocation), is_workspace(allocation)
    return Block._make([*head, _site(allocation), _site(free), *origin])


def _call_site(fields: Iterator[str]) -> CallSite:
    (kind, has_symbol), symbol, stack = _numbers(fields, 2), next(fields), read_stack(fields)
    call = CallSite(_WORK_KINDS[kind], None, None, _site(stack), caller_of(stack))
    return call._replace(name=_demangled(symbol), symbol=symbol) if has_symbol else call


def _demangled(symbol: str) -> str:
    if not symbol.startswith("_Z"):  # The demangler would take a plain name such as "f" for a type.
        return symbol
    return _core.demangle(symbol.encode(errors="surrogateescape")).decode(errors="surrogateescape")


def _site(stack: list[Frame]) -> Site | None:
    own = innermost_own(stack)
    return own and Site.of(own, own.source())
