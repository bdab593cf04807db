"""The last word on a run: what was found, how much was checked, and what was not."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuheap._analysis.findings import Finding, gravest_first
from gpuheap._base.text import counted
from gpuheap._checking import evidence
from gpuheap._checking.blame import findings_of
from gpuheap._checking.evidence import Coverage
from gpuheap._checking.suppression import Rule, without_suppressed
from gpuheap._reports.finding_text import finding_lines

MOST_OF_A_KIND = 20


class Verdict(NamedTuple):
    findings: list[Finding]
    suppressed: int
    blocks: int
    watched_calls: int
    gaps: list[str]
    complete: bool

    def of_failed_program(self) -> "Verdict":
        """It may have failed before it came to use and free the blocks that now look lost."""
        findings = (
            each._replace(severity="warning") if each.kind == "leak" else each
            for each in self.findings
        )
        return self._replace(findings=gravest_first(findings))

    def lines(self) -> Iterator[str]:
        if self.findings:
            yield from finding_lines(self.findings, MOST_OF_A_KIND)
        yield from self.conclusion()

    def conclusion(self) -> Iterator[str]:
        yield from self.gaps
        counts = Counter(finding.severity for finding in self.findings)
        found = [counted(counts[name], name) for name in ("error", "warning") if counts[name]]
        if not self.blocks and not found:
            yield "Nothing was checked, so this says nothing about the program."
            return
        result = (
            " and ".join(found) or f"No errors{'' if self.complete else ' in what was checked'}"
        )
        suppressed = f", {counted(self.suppressed, 'finding')} suppressed" * bool(self.suppressed)
        yield (
            f"{result}: {counted(self.blocks, 'block')} checked, "
            f"{counted(self.watched_calls, 'call')} on streams watched{suppressed}."
        )

    def as_json(self) -> dict[str, object]:
        return {
            "findings": [finding.as_json() for finding in self.findings],
            "suppressed": self.suppressed,
            "checked_blocks": self.blocks,
            "watched_calls": self.watched_calls,
            "unchecked": self.gaps,
            "complete": self.complete,
        }


def judge(
    processes: list[bytes], command: list[str], rules: Sequence[Rule], notes: Sequence[str]
) -> Verdict:
    """Each of a run's `notes` tells of memory or calls that the checker did not see."""
    seen = [evidence.parse(rows) for rows in processes]
    found = findings_of(seen, command)
    kept = without_suppressed(found, rules)
    coverage = [
        each for one in seen for each in one.coverage if each.blocks or each.unchecked_blocks
    ]
    blocks, gaps = sum(each.blocks for each in coverage), list(_gaps(coverage))
    watched = sum(each.watched_work for each in coverage)
    complete = blocks > 0 and not gaps and not notes
    return Verdict(kept, len(found) - len(kept), blocks, watched, gaps, complete)


def _gaps(coverage: list[Coverage]) -> Iterator[str]:
    if unchecked := sum(each.unchecked_blocks for each in coverage):
        yield (
            f"{counted(unchecked, 'block')} went unchecked, for lack of room, or because a graph "
            "was being captured or a stream was stalled."
        )
    if unguarded := sum(each.unguarded_blocks for each in coverage):
        yield f"{counted(unguarded, 'block')} had no guard, for lack of room or of pages."
    if untrappable := sum(each.untrappable_blocks for each in coverage):
        yield (
            f"A kernel's read after the free of {counted(untrappable, 'block')} would not have "
            "been seen. The heap had the memory before checking began, or CUDA chose its addresses."
        )
    if any(each.left_work_behind for each in coverage):
        yield "A stream was still busy at the last check, so its last work went unchecked."
    for cause in dict.fromkeys(each.stopped_by for each in coverage if each.stopped_by):
        # The rest of a fault's message recommends this very command.
        yield f"Checking stopped early. {cause.partition(' To find the kernel')[0]}"
    if cut_short := sum(not (each.finished or each.stopped_by) for each in coverage):
        who = "A process" if cut_short == 1 else f"{cut_short} processes"
        yield f"{who} ended with no last check, so errors in the latest blocks may be missing."
