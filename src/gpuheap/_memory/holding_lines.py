"""Live blocks, summed by the user's line that allocated them."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from gpuheap._base.sizes import format_size
from gpuheap._base.text import in_blocks, printable

# The live blocks of one stack: the innermost frame of each file in the stack, outermost first, and
# then the blocks' bytes and their number.
Holding = tuple[list[tuple[str, int, str]], int, int]

_MOST_LISTED = 5


class LineTotal(NamedTuple):
    file: str | None  # None for blocks whose stack is not known.
    line: int
    nbytes: int
    blocks: int

    def __str__(self) -> str:
        place = "unknown" if self.file is None else f"{printable(self.file)}:{self.line}"
        return f"{place} ({in_blocks(self.nbytes, self.blocks)})"


def by_line(holdings: Iterable[Holding]) -> list[LineTotal]:
    """Return the largest first. A stack with none of the user's code counts by its last frame."""
    # It is imported late, since it is slow to import.
    from gpuheap._base.frames import Frame, innermost_own

    nbytes: Counter[tuple[str | None, int]] = Counter()
    blocks: Counter[tuple[str | None, int]] = Counter()
    for calls, its_bytes, its_blocks in holdings:
        stack = list(map(Frame._make, calls))
        frame = innermost_own(stack) or next(reversed(stack), None)
        place = (frame.file, frame.line) if frame else (None, 0)
        nbytes[place] += its_bytes
        blocks[place] += its_blocks
    return [LineTotal(*place, total, blocks[place]) for place, total in nbytes.most_common()]


def listed(holders: list[LineTotal]) -> str:
    lines = [f"  {holder}" for holder in holders[:_MOST_LISTED]]
    if rest := holders[_MOST_LISTED:]:
        lines.append(f"  {len(rest)} more ({format_size(sum(each.nbytes for each in rest))})")
    return "\n".join(lines)
