"""Findings that the user has asked not to hear of."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from gpuheap._analysis.calls import Site
from gpuheap._analysis.findings import Finding
from gpuheap._checking import wording
from gpuheap.errors import InvalidArgumentError

_KINDS = sorted({*wording.KINDS.values(), "needless-copy", "unused"})
_RULE = re.compile(r"(?P<kind>[^:]*)(?::(?P<file>.+?)(?::(?P<line>[0-9]{1,9}))?)?", re.DOTALL)
_COMMENT = re.compile(r"(?:#|//|/\*)\s*gpuheap:\s*ignore\[([^\]]*)\]")


class Rule(NamedTuple):
    kind: str
    file: str | None  # The end of a path.
    line: int | None

    def covers(self, kind: str, sites: list[Site]) -> bool:
        if kind != self.kind or self.file is None:
            return kind == self.kind
        parts = PurePath(self.file).parts
        return any(
            PurePath(site.file).parts[-len(parts) :] == parts and self.line in (None, site.line)
            for site in sites
        )


def parse_rule(text: str) -> Rule:
    rule = _RULE.fullmatch(text.strip())
    if rule is None or rule["kind"] not in _KINDS:
        raise InvalidArgumentError(
            f"Cannot suppress {text!r}. Write KIND, KIND:FILE or KIND:FILE:LINE, where KIND is "
            f"one of {', '.join(_KINDS)}."
        )
    return Rule(rule["kind"], rule["file"], int(rule["line"]) if rule["line"] else None)


def without_suppressed(findings: Iterable[Finding], rules: Iterable[Rule] = ()) -> list[Finding]:
    return [finding for finding in findings if not _is_suppressed(finding, rules)]


def _is_suppressed(finding: Finding, rules: Iterable[Rule]) -> bool:
    sites = [site for site in (finding.allocated_at, *(m.site for m in finding.trail)) if site]
    comments = ",".join(kinds for site in sites for kinds in _COMMENT.findall(site.source))
    return finding.kind in map(str.strip, comments.split(",")) or any(
        rule.covers(finding.kind, sites) for rule in rules
    )
