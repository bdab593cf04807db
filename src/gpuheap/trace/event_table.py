"""Event traces: one row for each allocation and free, in program order."""

import re
from collections.abc import Iterable, Iterator
from itertools import count

from gpuheap.trace.cells import read_size, read_text
from gpuheap.trace.events import DEFAULT_STREAM, MOST_STREAMS, Event, TraceError, check_live_blocks
from gpuheap.trace.table import Row

COLUMNS = ("op", "id", "bytes", "stream")

_ZERO = re.compile(r"(0[xX])?0+([.,]0+)?")


def parse(rows: Iterable[Row]) -> Iterator[Event]:
    """Yield an event a row, remembering only the blocks that are live."""
    live: dict[str, Event] = {}
    blocks = count()
    streams: dict[str, int] = {}
    for line, (op, id_cell, size, stream) in rows:
        match op.lower():
            case "alloc":
                name = read_text(id_cell, "id", line)
                if name in live:
                    raise TraceError(
                        f"The block {name!r} is still live from line {live[name].line}.", line
                    )
                nbytes = read_size(size, "bytes", line)
                number = _stream_number(stream, streams, line)
                live[name] = Event("alloc", next(blocks), nbytes, number, line)
                check_live_blocks(len(live), line)
                yield live[name]
            case "free":
                name = read_text(id_cell, "id", line)
                if name not in live:
                    raise TraceError(
                        f"The block {name!r} was never allocated, or is already freed.", line
                    )
                yield _free(live.pop(name), size, line)
            case _:
                unknown = read_text(op, "op", line)
                raise TraceError(f"The op {unknown!r} is neither 'alloc' nor 'free'.", line)


def _free(allocation: Event, size: str, line: int) -> Event:
    # A recorder that hooks free(pointer) does not know the size, and writes nothing or 0.
    nbytes = read_size(size, "bytes", line) if size else 0
    if nbytes not in (0, allocation.nbytes):
        raise TraceError(
            f"This frees {nbytes} bytes, but line {allocation.line} allocated {allocation.nbytes}.",
            line,
        )
    return Event("free", allocation.block, allocation.nbytes, allocation.stream, line)


def _stream_number(cell: str, known: dict[str, int], line: int) -> int:
    """Give small numbers to a file's streams, which may be handles or names."""
    if cell == "0" or _ZERO.fullmatch(cell):
        return DEFAULT_STREAM
    number = known.setdefault(read_text(cell, "stream", line), len(known) + 1)
    if number > MOST_STREAMS:
        raise TraceError(
            f"The trace has over {MOST_STREAMS:,} streams. Is this the right column?", line
        )
    return number
