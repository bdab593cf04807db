"""Live blocks, summed by the user's line that allocated them."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from gpuheap._base.sizes import format_size
from gpuheap._base.text import counted, printable

# The innermost frame of each file in a stack, outermost first, and its blocks' bytes and number.
Holding = tuple[list[tuple[str, int, str]], int, int]

_MOST_LISTED = 5


class Holder(NamedTuple):
    file: str | None  # None for blocks whose stack is not known.
    line: int
    nbytes: int
    blocks: int

    def __str__(self) -> str:
        place = "unknown" if self.file is None else f"{printable(self.file)}:{self.line}"
        return f"{place} ({format_size(self.nbytes)} in {counted(self.blocks, 'block')})"


def by_line(holdings: Iterable[Holding]) -> list[Holder]:
    """Return the largest first. A stack with none of the user's code counts by its last frame."""
    from gpuheap._base.frames import Frame, innermost_own  # Late, since it is slow to import.

    nbytes: Counter[tuple[str | None, int]] = Counter()
    blocks: Counter[tuple[str | None, int]] = Counter()
    for calls, its_bytes, its_blocks in holdings:
        stack = list(map(Frame._make, calls))
        frame = innermost_own(stack) or next(reversed(stack), None)
        place = (frame.file, frame.line) if frame else (None, 0)
        nbytes[place] += its_bytes
        blocks[place] += its_blocks
    return [Holder(*place, total, blocks[place]) for place, total in nbytes.most_common()]


def listed(holders: list[Holder]) -> str:
    lines = [f"  {holder}" for holder in holders[:_MOST_LISTED]]
    if rest := holders[_MOST_LISTED:]:
        lines.append(f"  {len(rest)} more ({format_size(sum(each.nbytes for each in rest))})")
    return "\n".join(lines)
