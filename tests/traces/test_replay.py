import json
import os
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuheap.cli import progress
from gpuheap.trace import Trace
from support.scripted_traces import Script

pytestmark = pytest.mark.usefixtures("clean_slate")

TRACES = Path(__file__).parents[2] / "benchmarks" / "traces"
MIB = 1 << 20
EVENTS = f"""
    op,id,bytes,stream
    alloc,1,{100 * MIB},0
    alloc,2,{50 * MIB},77
    free,1,{100 * MIB},0
    alloc,3,0,0
"""
LIFETIMES = f"""
    id,lower,upper,size
    a,0,2,{100 * MIB}
    b,1,3,{50 * MIB}
    c,2,3,{100 * MIB}
"""


@pytest.mark.parametrize("text", [EVENTS, LIFETIMES], ids=["events", "lifetimes"])
def test_result_is_shown_and_written(gpuheap, write, text):
    result = gpuheap("replay", "--json", "out.json", write("trace.csv", text))
    report = json.loads(Path("out.json").read_text())
    assert result.returncode == 0
    assert "peak live 150.0 MiB" in result.stdout
    assert (report["driver"], report["fits"], report["stitching"]) == ("host", True, True)
    assert report["peak_held_bytes"] >= report["peak_live_bytes"] == 150 * MIB


def test_recorded_training_trace_holds_little_more_than_is_live(gpuheap):
    report = json.loads(
        gpuheap("replay", "--json", "-", TRACES / "resnet_multiscale.csv.xz").stdout
    )
    assert report["peak_live_bytes"] / MIB == pytest.approx(7095, abs=1)
    assert report["peak_held_bytes"] <= 1.02 * report["peak_live_bytes"]


def test_trace_may_come_from_a_pipe_and_play_in_plain_segments(gpuheap):
    result = gpuheap("replay", "--no-stitch", "--json", "-", "/dev/stdin", input=LIFETIMES)
    report = json.loads(result.stdout)
    assert (report["allocations"], report["stitching"]) == (3, False)


def test_trace_that_does_not_fit_gives_status_1_and_still_the_json(gpuheap, write):
    result = gpuheap("replay", "--limit", "128MiB", "--json", "-", write("trace.csv", EVENTS))
    report = json.loads(result.stdout)
    assert result.returncode == 1
    assert "does not fit at line 3" in result.stderr
    assert (report["fits"], report["allocations"], report["limit_bytes"]) == (False, 1, 128 * MIB)


def test_limit_may_come_from_the_environment(gpuheap, write, monkeypatch):
    monkeypatch.setenv("GPUHEAP_LIMIT", "128MiB")
    assert gpuheap("replay", write("trace.csv", EVENTS)).returncode == 1


def test_block_larger_than_any_device_does_not_fit(gpuheap, write):
    result = gpuheap("replay", write("trace.csv", f"id,lower,upper,size\na,0,1,{2**62}"))
    assert result.returncode == 1
    assert "does not fit at line 2" in result.stderr


@pytest.mark.parametrize(("limit", "status"), [("141GiB", 0), ("1PiB", 0), ("99GiB", 1)])
def test_host_driver_plays_a_device_as_large_as_the_limit(gpuheap, write, limit, status):
    trace = write("trace.csv", f"id,lower,upper,size\na,0,1,{100 << 30}")
    result = gpuheap("replay", "--limit", limit, trace)
    assert result.returncode == status
    assert ("peak live 100.0 GiB" in result.stdout) == (status == 0)


def test_out_of_memory_is_explained_in_lines(gpuheap, write):
    stderr = gpuheap("replay", "--limit", "128MiB", write("trace.csv", EVENTS)).stderr
    assert "gpuheap: The device's 80.0 GiB:" in stderr.splitlines()
    assert "\\n" not in stderr


def test_bad_row_is_named_and_stays_text(refused, write):
    message = refused("replay", write("[red]\x1b.csv", EVENTS + "    free,\x1b[2J[/b],8,0"))
    assert r"[red]\x1b.csv, line 6: The block '\x1b[2J[/b]' was never allocated" in message


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Missing argument"),
        (["absent.csv"], "absent.csv: Cannot open the file"),
        ([os.fsdecode(b"\xff.csv")], "Cannot open the file"),
        (["--limit", "0", "trace.csv"], "allows nothing"),
        (["--json", "./trace.csv", "trace.csv"], "would overwrite trace.csv"),
    ],
    ids=ascii,
)
def test_wrong_use_is_refused(refused, write, words, cause):
    write("trace.csv", EVENTS)
    assert cause in refused("replay", *words)


def test_full_disk_gets_a_message(start, write):
    with Path("/dev/full").open("w") as full:
        job = start("replay", write("trace.csv", EVENTS), stdout=full)
    assert job.stderr.read().endswith("Cannot write the result: No space left on device.\n")
    assert job.wait() == 2


@pytest.mark.parametrize(
    "words", [["replay"], ["replay", "--json", "-"], ["report"], ["report", "--json", "out"]]
)
def test_reader_that_has_left_is_no_error(start, words):
    reading, writing = os.pipe()
    os.close(reading)
    job = start(*words, Script().save("job"), stdout=writing)
    os.close(writing)
    assert "pipe" not in job.stderr.read()
    assert job.wait() == 0


def test_terminal_gets_a_progress_bar(start, write, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    rows = "".join(f"{n},{n},{n + 1},256\n" for n in range(1024))
    screen, terminal = os.openpty()
    job = start("replay", write("trace.csv", "id,lower,upper,size\n" + rows), stderr=terminal)
    shown = b""
    os.close(terminal)
    while b"2,048 events" not in shown:
        shown += os.read(screen, 4096)
    assert job.wait() == 0
    os.close(screen)


def test_log_gets_an_occasional_line_of_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count().__next__))
    with progress.with_progress(Trace(iter(range(15_000)), lambda: 0.25)) as events:
        assert list(events) == list(range(15_000))
    assert capsys.readouterr().err.splitlines() == [
        "gpuheap: Replayed 1,024 events (25%).",
        "gpuheap: Replayed 11,264 events (25%).",
    ]
