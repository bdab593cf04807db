"""What the terminal and the page both say."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from gpuheap._analysis.holders import Grouping
from gpuheap._analysis.process import Process
from gpuheap._base.sizes import format_size
from gpuheap._base.text import counted

TITLES = {
    Grouping.LINE: "line",
    Grouping.LIBRARY: "library",
    Grouping.ROLE: "role in training",
    Grouping.MODULE: "nn.Module",
    Grouping.LIBRARY_FRAME: "library frame",
    Grouping.NAME: "name",
}

_MOST_HEAPS = 8


def seconds(time_ns: int) -> str:
    return f"{time_ns / 1e9:,.3f} s"


def command_of(process: Process) -> str:
    """Return the command without the interpreter's folder, which is long and says little."""
    words = process.header.command
    return shlex.join([Path(words[0]).name, *words[1:]]) if words else ""


def remarks(process: Process) -> Iterator[str]:
    """Yield the sentences that qualify a process's figures."""
    yield from process.notes
    if process.would_hold_bytes is not None:
        yield (
            f"The libraries' own allocators held {format_size(process.peak_held_bytes)}. "
            f"gpuheap would have held {format_size(process.would_hold_bytes)}."
        )
    if len(process.heaps) > 1:
        largest = sorted(process.heaps, key=lambda heap: -heap.peak_live_bytes)[:_MOST_HEAPS]
        each = (f"{format_size(h.peak_live_bytes)} on {h.driver}:{h.device}" for h in largest)
        rest = ", and smaller ones" if len(process.heaps) > _MOST_HEAPS else ""
        yield f"The peaks are sums over {len(process.heaps):,} heaps: {', '.join(each)}{rest}."
    if process.peak_pinned_bytes:
        yield f"Pinned host memory peaked at {format_size(process.peak_pinned_bytes)}."
    if process.traffic:
        moved = (
            f"{op} {format_size(nbytes)} in {counted(calls, 'call')}"
            for op, calls, nbytes in process.traffic
        )
        yield f"Through gpuheap's own calls: {', '.join(moved)}."
