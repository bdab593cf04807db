"""A report as lines of plain text. Whoever prints them escapes what a terminal would obey."""

import itertools
from collections.abc import Iterator

from gpuheap._analysis.holders import Grouping, Holder
from gpuheap._analysis.job import Job
from gpuheap._analysis.process import Moment, Process
from gpuheap._base.sizes import format_size
from gpuheap._base.text import counted
from gpuheap._reports.finding_text import finding_lines, place, source_of
from gpuheap._reports.phrases import TITLES, command_of, remarks, seconds


def job_lines(job: Job, top: int) -> Iterator[str]:
    if len(job.processes) > 1:
        yield from _side_by_side(job)
    yield from _process_lines(job.processes[job.focus], top)
    yield ""
    yield from finding_lines(job.findings, top)


def _side_by_side(job: Job) -> Iterator[str]:
    width = max(map(len, job.processes))
    yield f"{'':{width}}  {'Peak live':>10}  {'Peak held':>10}  {'Allocations':>12}"
    for name, process in job.processes.items():
        live, held = format_size(process.peak_live_bytes), format_size(process.peak_held_bytes)
        flags = ["  outlier"] * bool(job.outlier and job.outlier.name == name)
        flags += ["  ran out of memory"] * bool(process.refusals)
        yield f"{name:{width}}  {live:>10}  {held:>10}  {process.allocations:>12,}{''.join(flags)}"
    yield job.outlier.message if job.outlier else "No process stands out."
    for name, process in job.processes.items():
        if name != job.focus:
            yield from (f"In {name}: {note}" for note in process.notes)
    yield ""


def _process_lines(process: Process, top: int) -> Iterator[str]:
    command = command_of(process)
    yield f"{process.path}: {command}" if command else process.path
    yield (
        f"{counted(process.allocations, 'allocation')} in {seconds(process.end_ns)}, "
        f"peak live {format_size(process.peak_live_bytes)}, "
        f"peak held {format_size(process.peak_held_bytes)}"
    )
    yield from remarks(process)
    if refusals := process.refusals:
        last = refusals[-1]
        often = f" {len(refusals):,} times, last" if refusals[1:] else ""
        asker = f"{place(last.site)} asked" if last.site else "a request"
        yield ""
        yield (
            f"Out of memory{often} at {seconds(last.time_ns)}: "
            f"{asker} for {format_size(last.nbytes)}."
        )
        yield from (f"  {line}" for line in last.explanation.splitlines())
    if process.chosen:
        yield from _moment_lines("The chosen moment", process.chosen, top)
    elif process.peak.nbytes:
        yield from _moment_lines("The peak", process.peak, top)


def _moment_lines(title: str, moment: Moment, top: int) -> Iterator[str]:
    yield ""
    yield f"{title}: {format_size(moment.nbytes)} live at {seconds(moment.time_ns)}"
    for by, holders in moment.holders.items():
        if not holders:
            continue
        yield ""
        yield f"By {TITLES[by]}"
        shown, rest = (holders, []) if by is Grouping.ROLE else (holders[:top], holders[top:])
        if rest:
            nbytes, blocks = sum(h.nbytes for h in rest), sum(h.blocks for h in rest)
            shown.append(Holder(f"{len(rest):,} more", nbytes, blocks))
        labels = [place(holder.site) if holder.site else holder.label for holder in shown]
        width = max(map(len, itertools.compress(labels, (h.site for h in shown))), default=0)
        for holder, label in zip(shown, labels, strict=True):
            share = holder.nbytes / max(moment.nbytes, 1)
            blocks_word = "block " if holder.blocks == 1 else "blocks"
            source = source_of(holder.site) if holder.site else ""
            yield (
                f"  {format_size(holder.nbytes):>10} {share:4.0%} {holder.blocks:>7,} "
                f"{blocks_word}  {label:{width}}  {source}"
            ).rstrip(" ")
