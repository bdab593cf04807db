"""What the native checker has seen, as cpp/check/evidence.cpp writes it."""

import contextlib
import json
import linecache
from typing import Any, NamedTuple

from gpuheap._analysis.calls import Site
from gpuheap._base.frames import Frame, innermost_own


class Block(NamedTuple):
    serial: int
    begin: int
    end: int
    room_begin: int  # With its red zones.
    room_end: int
    library: str
    allocated_at: Site | None
    freed_at: Site | None

    @property
    def nbytes(self) -> int:
        return self.end - self.begin


class Deed(NamedTuple):
    kind: str  # "kernel", "function", "graph", "upload", "download", "copy", "fill" or "call".
    name: str | None
    symbol: str | None
    site: Site | None


class Tally(NamedTuple):
    """Sightings that differ only in their block. The first one is the example."""

    key: tuple[str, int]
    what: str
    block: Block | None
    other_blocks: tuple[Block, ...]
    culprit: Deed | None
    earlier: Deed | None
    suspects: tuple[Deed, ...]
    sure: bool
    begin: int
    end: int
    sightings: int
    blocks: int
    total_bytes: int
    nanoseconds: int


class Coverage(NamedTuple):
    driver: str
    blocks: int
    unchecked_blocks: int
    unguarded_blocks: int
    untrappable_blocks: int
    watched_work: int
    finished: bool
    left_work_behind: bool
    stopped_by: str


class Evidence(NamedTuple):
    """Of one process."""

    tallies: list[Tally]
    coverage: list[Coverage]


def parse(lines: bytes) -> Evidence:
    """A later line about the same thing has the newer counts."""
    tallies, coverage = {}, {}
    for line in lines.split(b"\n"):
        # The last line of a process that was killed may be cut short.
        with contextlib.suppress(json.JSONDecodeError):
            fields = json.loads(line.decode(errors="surrogateescape"))
            if "what" in fields:
                tallies[fields["driver"], fields["number"]] = fields
            else:
                coverage[fields["driver"]] = Coverage(**fields)
    return Evidence([_tally(key, each) for key, each in tallies.items()], list(coverage.values()))


def _tally(key: tuple[str, int], fields: dict[str, Any]) -> Tally:
    return Tally(
        **{name: fields.get(name) for name in Tally._fields}  # type: ignore[arg-type]
    )._replace(
        key=key,
        block=fields["block"] and _block(fields["block"]),
        other_blocks=tuple(map(_block, fields["other_blocks"])),
        culprit=fields["culprit"] and _deed(fields["culprit"]),
        earlier=fields["earlier"] and _deed(fields["earlier"]),
        suspects=tuple(dict.fromkeys(map(_deed, fields["suspects"]))),
    )


def _block(fields: dict[str, Any]) -> Block:
    allocated, freed = _site(fields.pop("allocated")), _site(fields.pop("freed") or [])
    return Block(**fields, allocated_at=allocated, freed_at=freed)


def _deed(fields: dict[str, Any]) -> Deed:
    return Deed(fields["kind"], fields["name"], fields["symbol"], _site(fields["stack"]))


def _site(stack: list[list[Any]]) -> Site | None:
    own = innermost_own(list(map(Frame._make, stack)))
    return own and Site(own.file, own.line, linecache.getline(own.file, own.line).strip())
