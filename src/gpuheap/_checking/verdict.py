"""The last word on a run: what was found, how much was checked, and what was not."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuheap._analysis.findings import Finding, gravest_first
from gpuheap._base.text import counted
from gpuheap._checking import evidence, wording
from gpuheap._checking.blame import findings_of
from gpuheap._checking.gaps import Gap, gaps_in, reason_in
from gpuheap._checking.modes import Mode
from gpuheap._checking.suppression import Rule, without_suppressed
from gpuheap._reports.finding_text import finding_lines

MOST_OF_A_KIND = 20
_SETTLED_BY_SAMPLES = "race", "unsampled-race"


class Verdict(NamedTuple):
    findings: list[Finding]
    suppressed: int
    blocks: int
    watched_calls: int
    gaps: list[Gap]
    notes: Sequence[str]
    mode: Mode

    @property
    def complete(self) -> bool:
        return self.blocks > 0 and not self.gaps and not self.notes

    @property
    def suspicions(self) -> list[Finding]:
        """The findings that would be errors if something had confirmed them."""
        kinds = wording.KINDS.values()
        return [each for each in self.findings if each.severity == "advice" and each.kind in kinds]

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
        yield from (gap.text for gap in self.gaps)
        yield " ".join([self._result(), *self._reservations()])

    def _result(self) -> str:
        counts = Counter(finding.severity for finding in self.findings)
        found = [counted(counts[name], name) for name in ("error", "warning") if counts[name]]
        if not self.blocks and not found:
            return "Nothing was checked, so this says nothing about the program."
        result = (
            " and ".join(found) or f"No errors{'' if self.complete else ' in what was checked'}"
        )
        suppressed = f", {counted(self.suppressed, 'finding')} suppressed" * bool(self.suppressed)
        return (
            f"{result}: {counted(self.blocks, 'block')} checked, "
            f"{counted(self.watched_calls, 'call')} on streams watched{suppressed}."
        )

    def _reservations(self) -> Iterator[str]:
        reasons = [*(gap.reason for gap in self.gaps), *map(reason_in, self.notes)]
        if reasons:
            yield f"The check is incomplete: {'; '.join(dict.fromkeys(reasons))}."
        elif not self.blocks:
            yield "No block came from the heap."
        if self.suspicions:
            doubt = f"{counted(len(self.suspicions), 'suspicion')} could not be confirmed"
            lack_samples = any(each.variety in _SETTLED_BY_SAMPLES for each in self.suspicions)
            if lack_samples and not self.mode.precise:
                yield f"{doubt}; run again with --precise."
            else:
                yield f"{doubt}. Not even --precise shows who read or wrote, so see the advice."

    def as_json(self) -> dict[str, object]:
        return {
            "findings": [finding.as_json() for finding in self.findings],
            "suppressed": self.suppressed,
            "checked_blocks": self.blocks,
            "watched_calls": self.watched_calls,
            "suspicions": len(self.suspicions),
            "unchecked": [gap.text for gap in self.gaps],
            "complete": self.complete,
        }


def judge(
    processes: list[bytes],
    command: list[str],
    mode: Mode,
    rules: Sequence[Rule],
    notes: Sequence[str],
) -> Verdict:
    """Each of a run's `notes` tells of memory or calls that the checker did not see."""
    seen = [evidence.parse(rows) for rows in processes]
    found = findings_of(seen, command)
    kept = without_suppressed(found, rules)
    coverage = [
        each for one in seen for each in one.coverage if each.blocks or each.unchecked_blocks
    ]
    gaps = list(gaps_in(coverage, [tally for one in seen for tally in one.tallies]))
    blocks = sum(each.blocks for each in coverage)
    watched = sum(each.watched_work for each in coverage)
    return Verdict(kept, len(found) - len(kept), blocks, watched, gaps, notes, mode)
