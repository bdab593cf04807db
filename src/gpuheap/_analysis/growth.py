"""Memory that keeps climbing over the steps of a loop."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy

from gpuheap._analysis.calls import Site
from gpuheap._analysis.findings import Finding
from gpuheap._analysis.history import History, Integers, totals
from gpuheap._analysis.steps import Loop
from gpuheap._base.sizes import format_size

_MOST_SAMPLES = 256
_MOST_SUSPECTS = 4096
_FEWEST_RISES = 3
# A line that only replaces one block by a larger one needs more rises, since it may just have met a
# run of longer batches.
_FEWEST_RISES_IN_SIZE_ALONE = 7


class _Climb(NamedTuple):
    group: int
    nbytes: int
    steps: int


def growth(history: History, loops: list[Loop]) -> Iterator[Finding]:
    """A finding's `nbytes` is what its line gains in a step."""
    sites, site_of_stack = history.stacks.sites()
    told: set[Site | None] = set()
    for loop in loops:
        samples = _Samples(history, loop)
        # Grouped by stack, a small leak shows even under a line such as `trainer.train()`, whose
        # total swings widely.
        by_stack: dict[int, list[_Climb]] = defaultdict(list)
        for climb in samples.climbs(numpy.arange(len(site_of_stack))):
            by_stack[int(site_of_stack[climb.group])].append(climb)
        # Grouped by line, a leak shows even if its stack differs from step to step.
        by_site = {climb.group: climb for climb in samples.climbs(site_of_stack)}
        for index in by_stack.keys() | by_site.keys():
            if sites[index] not in told:
                told.add(sites[index])
                parts = by_stack[index]
                climb = _joined(parts, by_site.get(index))
                yield _finding(climb, loop, sites[index], _culprit(history, parts))


def _joined(parts: list[_Climb], whole: _Climb | None) -> _Climb:
    if not parts:
        assert whole is not None
        return whole
    steps = max(part.steps for part in parts)
    joined = _Climb(0, sum(part.nbytes for part in parts), steps)
    return whole if whole and whole.nbytes > 2 * joined.nbytes else joined


def _culprit(history: History, parts: list[_Climb]) -> str:
    if not parts:
        return ""
    context = history.stacks.contexts[max(parts, key=lambda part: part.nbytes).group]
    return f" The largest part comes from {context.library_frame}." if context.library_frame else ""


def _finding(climb: _Climb, loop: Loop, site: Site | None, culprit: str) -> Finding:
    per_step = max(round(climb.nbytes / climb.steps), 1)
    message = (
        f"Grows by {format_size(per_step)} a step: {format_size(climb.nbytes)} over "
        f"{climb.steps:,} steps, counted by {loop.marked_by}.{culprit}"
    )
    return Finding("growth", "warning", message, per_step, site)


class _Samples:
    """The blocks that are live at evenly spaced steps, the last step among them."""

    def __init__(self, history: History, loop: Loop) -> None:
        blocks = history.blocks
        self._stride = -(-len(loop.positions) // _MOST_SAMPLES)
        positions = loop.positions[:: -self._stride][::-1]
        self._count = len(positions)
        enters = numpy.searchsorted(positions, blocks.born).astype(numpy.int16)
        leaves = numpy.searchsorted(positions, blocks.died).astype(numpy.int16)
        seen = enters < leaves
        self._enters, self._leaves = enters[seen], leaves[seen]
        self._stack, self._nbytes = blocks.stack[seen], blocks.nbytes[seen]

    def climbs(self, group_of_stack: Integers) -> Iterator[_Climb]:
        groups, length = group_of_stack[self._stack], len(group_of_stack)
        gain = self._level(groups, length, self._count - 1)
        gain -= self._level(groups, length, (self._count - 1) // 2)
        suspects = numpy.argsort(-gain)[: min(numpy.count_nonzero(gain > 0), _MOST_SUSPECTS)]
        row_of_group = numpy.full(length, len(suspects), numpy.int32)
        row_of_group[suspects] = numpy.arange(len(suspects))
        rows = row_of_group[groups]
        nbytes = self._levels(rows, len(suspects) + 1, self._nbytes)
        blocks = self._levels(rows, len(suspects) + 1, numpy.ones(len(rows), numpy.int8))
        for row, group in enumerate(suspects.tolist()):
            if rise := _lasting_rise(nbytes[row], blocks[row]):
                yield _Climb(group, rise[0], rise[1] * self._stride)

    def _level(self, groups: Integers, length: int, sample: int) -> Integers:
        live = (self._enters <= sample) & (sample < self._leaves)
        return totals(groups[live], self._nbytes[live], length)

    def _levels(self, rows: Integers, height: int, amounts: Integers) -> Integers:
        width = self._count + 1
        rises = totals(rows * width + self._enters, amounts, height * width)
        rises -= totals(rows * width + self._leaves, amounts, height * width)
        return rises.reshape(height, width).cumsum(axis=1)[:, :-1]


def _lasting_rise(nbytes: Integers, blocks: Integers) -> tuple[int, int] | None:
    """Return the bytes gained and the samples that it took, if the climb goes on to the end."""
    samples = len(nbytes)
    # The first blocks are the working set. The floor is what is never given back.
    start = int((nbytes > 0).argmax())
    nbytes, blocks = nbytes[start:], blocks[start:]
    floor = numpy.minimum.accumulate(nbytes[::-1])[::-1]
    rises = numpy.flatnonzero(numpy.diff(floor)) + 1
    fewest = min(_FEWEST_RISES, samples - 1)
    if blocks[-1] - blocks[0] < fewest:
        fewest = _FEWEST_RISES_IN_SIZE_ALONE
    if len(rises) < fewest:
        return None
    # A list that is emptied every so often has also risen since it was last emptied. It is no leak,
    # so the rise must be well above the deepest fall.
    if floor[-1] - floor[0] <= 2 * (numpy.maximum.accumulate(nbytes) - nbytes).max():
        return None
    # A leak may begin late, so it is measured from one usual pause before its first rise.
    pauses = numpy.diff(rises)
    first, last = max(int(rises[0] - numpy.median(pauses)), 0), len(floor) - 1
    if last - rises[-1] > 1.5 * pauses.max() or _slows_down(floor[first:], int(pauses.max())):
        return None
    return int(floor[-1] - floor[first]), last - first


def _slows_down(floor: Integers, longest_pause: int) -> bool:
    """A cache with random keys never quite stops, but its misses become rare."""
    steps = len(floor) - 1
    recent = min(max(steps // 3, longest_pause), steps)
    return bool((floor[-1] - floor[-1 - recent]) / recent < 0.4 * (floor[-1] - floor[0]) / steps)
