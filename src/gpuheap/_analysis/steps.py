"""Find a program's loops, and where each of their steps begins."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy

from gpuheap._analysis.history import History, Integers, Mask
from gpuheap._analysis.pytorch import Phase
from gpuheap._analysis.stacks import NO_STACK
from gpuheap.trace.schema import Op

FEWEST_STEPS = 3
# Fewer repeats than this are as likely a handful of buffers that are being set up.
_FEWEST_INFERRED_STEPS = 5
_MOST_LOOPS = 8
_RHYTHM_SAMPLE = 2000
_SMALLEST_SHARE_OF_JOB = 0.2
_COPIES = [Op.UPLOAD, Op.DOWNLOAD, Op.COPY, Op.FILL]


class Loop(NamedTuple):
    positions: Integers  # The same point in each step.
    marked_by: str


def loops_of(history: History) -> list[Loop]:
    """The main loop comes first."""
    for find in _marked_by_calls, _marked_by_optimizer, _marked_by_recurring_stack:
        if loops := list(find(history)):
            return loops
    return []


def _marked_by_calls(history: History) -> Iterator[Loop]:
    steps = history.marks.op == Op.STEP
    positions, stacks = history.marks.position[steps], history.marks.stack[steps]
    if len(positions) < FEWEST_STEPS:
        return
    yield Loop(positions, "gpuheap.step()")
    # Each caller of `step` is also a loop of its own. Otherwise a leak of the training loop would
    # look like a cache that has filled, once an evaluation loop follows it.
    if len(callers := _commonest(stacks)) > 1:
        for stack in callers:
            if numpy.count_nonzero(stacks == stack) >= FEWEST_STEPS:
                yield Loop(positions[stacks == stack], "gpuheap.step()")


def _marked_by_optimizer(history: History) -> Iterator[Loop]:
    """A step is the first allocation of an optimizer after a backward pass."""
    blocks = history.blocks
    phase = history.stacks.table(lambda context: context.phase)[blocks.stack]
    training = numpy.flatnonzero(phase >= Phase.BACKWARD)
    follows_backward = numpy.diff(phase[training]) > 0
    firsts = training[1:][follows_backward]
    callers = history.stacks.table(lambda context: context.entry)[blocks.stack[firsts]]
    for caller in _commonest(callers):
        positions = blocks.born[firsts[callers == caller]] - 1
        if len(positions) >= FEWEST_STEPS:
            yield Loop(positions, "the optimizer's steps")


def _commonest(stacks: Integers) -> list[int]:
    counts = numpy.bincount(stacks)
    return [int(stack) for stack in numpy.argsort(-counts)[:_MOST_LOOPS] if counts[stack]]


def _marked_by_recurring_stack(history: History) -> Iterator[Loop]:
    """Find the stack that recurs over the longest stretch, and repeat outside that stretch."""
    activity = _Activity(history)
    first, last, count = activity.first, activity.last, activity.count
    recurs = count >= _FEWEST_INFERRED_STEPS
    candidates = recurs & _may_mark_steps(history, activity)
    period = (last - first) / numpy.maximum(count - 1, 1)
    for tried in range(_MOST_LOOPS):
        if not candidates.any():
            return
        widest = numpy.where(candidates, last - first, -1).argmax()
        start, stop = first[widest], last[widest]
        if stop - start < _SMALLEST_SHARE_OF_JOB * len(activity.stack):
            return
        # A stack that stops early only fills a cache. Of the stacks that recur throughout, the one
        # that comes first opens the loop's body.
        slack = 1.5 * period
        throughout = recurs & (first - slack <= start) & (last + slack >= stop)
        opener = int(numpy.where(throughout & candidates, first, stop + 1).argmin())
        context = history.stacks.contexts[opener]
        line = history.stacks.within(context.site_stack or opener)
        positions = activity.steps_of(opener, line, throughout)
        # A loop that frees nothing is building something, and counts only if it is the program's
        # longest.
        frees = (history.changes.sign[positions[0] + 1 : positions[-1] + 1] < 0).any()
        if frees or not (tried or context.in_comprehension):
            yield Loop(positions, f"returns to {context.site or history.stacks.calls[opener]}")
        candidates &= (last < start) | (first > stop)


class _Activity:
    """Allocations, copies and fills in order, and each stack's first and last among them."""

    def __init__(self, history: History) -> None:
        blocks, marks, stacks = history.blocks, history.marks, len(history.stacks.parents)
        copies, own = numpy.isin(marks.op, _COPIES), ~blocks.inherited
        before = blocks.born[own] - 1
        places = numpy.searchsorted(before, marks.position[copies])
        self.position = numpy.insert(before, places, marks.position[copies])
        self.stack = numpy.insert(blocks.stack[own], places, marks.stack[copies])
        self.count = numpy.bincount(self.stack, minlength=stacks)
        order = numpy.arange(len(self.stack), dtype=numpy.int32)
        self.first = numpy.full(stacks, len(order), numpy.int32)
        self.last = numpy.full(stacks, -1, numpy.int32)
        numpy.minimum.at(self.first, self.stack, order)
        numpy.maximum.at(self.last, self.stack, order)

    def steps_of(self, opener: int, line: Mask, body: Mask) -> Integers:
        """One line may allocate several times, so a step begins on coming back from another."""
        in_body = body[self.stack]
        on_line = line[self.stack[in_body]]
        returns = on_line & ~numpy.concatenate([[False], on_line[:-1]])
        if numpy.count_nonzero(returns) >= _FEWEST_INFERRED_STEPS:
            return numpy.asarray(self.position[in_body][returns])
        repeats = self.position[self.stack == opener]
        return numpy.asarray(repeats[:: _period(numpy.diff(repeats[-_RHYTHM_SAMPLE:]))])


def _period(gaps: Integers) -> int:
    """In a loop of one line, only the rhythm of allocations and frees tells the steps."""
    for period in range(1, len(gaps) // _FEWEST_INFERRED_STEPS + 1):
        if (gaps[period:] == gaps[:-period]).mean() >= 1 - 0.5 / max(period, 10):
            return period
    return 1


def _may_mark_steps(history: History, activity: _Activity) -> Mask:
    """Return whether each stack may mark the steps of the program's own loop.

    Layers, parameters and generated tokens recur too, in loops that are not the program's. So of
    all that happens within one line's call of a model, only the last allocation may mark a step.
    """
    stacks = history.stacks
    phase = stacks.table(lambda context: context.phase)
    entry = stacks.table(lambda context: context.entry)
    generating = stacks.table(lambda context: context.generating)
    last_of_entry = numpy.full(len(entry), -1, numpy.int32)
    numpy.maximum.at(last_of_entry, entry, activity.last)
    ends_a_call = (phase == Phase.FORWARD) & (activity.last == last_of_entry[entry])
    allowed: Mask = ((phase == Phase.NONE) | ends_a_call) & (generating == 0)
    allowed[NO_STACK] = False
    return allowed
