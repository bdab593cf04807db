"""The out-of-memory error that a process has left for the summary.

Python's explanation is whole. A call that cannot run Python leaves the fields that
cpp/heap/shortage.cpp writes: a headline, its own stack, and the size, count and stack of holders.
"""

import contextlib

from gpuheap._base.blaming import innermost_own
from gpuheap._base.frames import read_stack
from gpuheap._memory.holding_lines import by_line, listed
from gpuheap._memory.shortage import ADVICE_TO_RECORD


def explanation_of(saved: str) -> str:
    headline, *rest = saved.split("\0")
    if not rest:
        return saved
    lines, fields, holdings = [headline], iter(rest[:-1]), []
    with contextlib.suppress(StopIteration):  # The disk may have been full.
        if asker := innermost_own(read_stack(fields)):
            lines.append(f"The request came from {asker.place}.")
        for nbytes in fields:
            blocks = int(next(fields))
            holdings.append((read_stack(fields), int(nbytes), blocks))
    lines += ["Largest holders:", listed(by_line(holdings))] if holdings else [ADVICE_TO_RECORD]
    return "\n".join(lines)
