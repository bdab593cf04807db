"""What a run left unchecked."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuheap._base.text import counted
from gpuheap._checking import wording
from gpuheap._checking.evidence import Coverage, Tally


class Gap(NamedTuple):
    reason: str  # A few words for the run's last line.
    text: str


def gaps_in(coverage: list[Coverage], tallies: list[Tally]) -> Iterator[Gap]:
    yield from _of_memory(coverage)
    yield from _of_work(coverage, [tally for tally in tallies if tally.what == "halt"])


def reason_in(note: str) -> str:
    """A note begins with what happened, and goes on to causes and remedies."""
    return note.partition(". ")[0].removesuffix(".")


def _of_memory(coverage: list[Coverage]) -> Iterator[Gap]:
    if unchecked := sum(each.unchecked_blocks for each in coverage):
        reason = f"{counted(unchecked, 'block')} went unchecked"
        yield Gap(
            reason,
            f"{reason}, for lack of room, or because a graph was being captured or a stream was "
            "stalled.",
        )
    if unguarded := sum(each.unguarded_blocks for each in coverage):
        reason = f"{counted(unguarded, 'block')} had no guard"
        yield Gap(reason, f"{reason}, for lack of room or of pages.")
    if untrappable := sum(each.untrappable_blocks for each in coverage):
        reason = f"read after the free of {counted(untrappable, 'block')} would not have been seen"
        yield Gap(
            f"a {reason}",
            f"A kernel's {reason}. The heap had the memory before checking began, or CUDA chose "
            "its addresses.",
        )
    if any(each.met_managed_memory for each in coverage):
        yield Gap(
            "managed memory went unchecked",
            "The program has managed memory, which is never checked.",
        )
    if any(each.met_other_memory for each in coverage):
        yield Gap(
            "some device memory was not in the heap's blocks",
            "Some device memory was not in the heap's blocks, and went unchecked. It may be a "
            "graph's pool, an arena, another process's block, or pages that a library maps itself.",
        )


def _of_work(coverage: list[Coverage], halts: list[Tally]) -> Iterator[Gap]:
    if any(each.met_opaque_work for each in coverage):
        yield Gap(
            "some work did not show its blocks",
            "Some work did not show its blocks: a graph that was built by hand or changed, a "
            "batch or a box of copies, or a copy of a CUDA array. Its races and stale pointers "
            "went unchecked.",
        )
    if any(each.fell_behind for each in coverage):
        yield Gap(
            "too much was queued to check all of it",
            "The program queued over 1,024 copies of pinned memory without a wait, or much work on "
            "a stream that stood still. Some of that went unchecked.",
        )
    running = "".join(dict.fromkeys(map(wording.halt, halts)))
    if any(each.left_work_behind for each in coverage):
        yield Gap(
            "a stream was still busy",
            "A stream was still busy at the last check, so its last work went unchecked.",
        )
    for cause in dict.fromkeys(each.stopped_by for each in coverage if each.stopped_by):
        # The rest of a fault's message recommends this very command.
        text = f"Checking stopped early. {cause.partition(' To find the kernel')[0]}{running}"
        yield Gap("checking stopped early", text)
    if cut_short := sum(not (each.finished or each.stopped_by) for each in coverage):
        who = "a process" if cut_short == 1 else f"{cut_short} processes"
        reason = f"{who} ended with no last check"
        yield Gap(reason, f"{reason.capitalize()}, so errors in the latest blocks may be missing.")
