"""Evidence that only a GPU's order of sweeps produces, and what is made of it."""

import shlex

import pytest

from gpuheap._analysis.calls import Site
from gpuheap._checking.blame import findings_of
from gpuheap._checking.evidence import Block, CallSite, Evidence, Tally

ZONE, SIZE = 512, 256
ROOM = ZONE + SIZE + ZONE


def block(place, line):
    room = place * ROOM
    site = Site("job.py", line, "")
    return Block(place, room + ZONE, room + ZONE + SIZE, room, room + ROOM, "cupy", site, site)


def damage(what, block, begin, end):
    kernel = CallSite("kernel", "number", "number", Site("job.py", 9, ""))
    key = 0, begin
    return Tally(key, what, block, (), kernel, None, (), True, begin, end, 1, 1, end - begin, 0)


def blamed(*tallies):
    return findings_of([Evidence(list(tallies), [])], ["python", "job.py"])


def test_neighbours_of_a_long_overrun_are_not_blamed_whichever_is_the_example():
    source, first, second = block(0, line=1), block(1, line=2), block(2, line=2)
    overrun = damage("overrun", source, source.end, source.room_end)
    echoes = (
        damage("underrun", second, second.room_begin, second.begin),
        damage("overrun", first, first.end, first.room_end),
    )
    assert [finding.allocated_at.line for finding in blamed(overrun, *echoes)] == [1]


def test_neighbour_is_blamed_when_the_overrun_stopped_short_of_it():
    source, neighbour = block(0, line=1), block(1, line=2)
    findings = blamed(
        damage("overrun", source, source.end, source.end + 4),
        damage("underrun", neighbour, neighbour.room_begin, neighbour.begin),
    )
    assert sorted(finding.allocated_at.line for finding in findings) == [1, 2]


@pytest.mark.parametrize(
    ("what", "option"), [("overrun", "--unpooled"), ("stale-write", "--no-reuse")]
)
def test_sanitizer_runs_under_the_option_that_exposes_the_error(what, option):
    victim = block(0, line=1)
    (finding,) = blamed(damage(what, victim, victim.end - 4, victim.end + 4))
    assert shlex.split(finding.sanitizer)[:5] == [
        "gpuheap",
        "run",
        option,
        "--",
        "compute-sanitizer",
    ]
