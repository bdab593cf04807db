"""A file of each format version, as its release wrote it. These files are never made anew."""

import json
from pathlib import Path

import pytest

from gpuheap.trace.schema import FORMAT_VERSION
from support import MiB

TRACES = Path(__file__).parents[1] / "traces"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_trace_of_each_version_opens_whole(gpuheap, version):
    trace = TRACES / f"format-{version}.gpuheap"
    report, replay = (gpuheap(command, "--json", "-", trace) for command in ("report", "replay"))
    for result in report, replay:
        figures = json.loads(result.stdout)
        assert (figures["allocations"], figures["peak_live_bytes"]) == (24, 15 * MiB)
    findings = json.loads(report.stdout)["findings"]
    assert [(f["kind"], f["nbytes"], f["allocated_at"]["line"]) for f in findings] == [
        ("growth", MiB, 5),
        ("leak", 12 * MiB, 5),
    ]
    for text in "asked for 1.0 TiB", "upload 96 B", 'heap.alloc("1MiB", name="history")':
        assert text in report.stderr
