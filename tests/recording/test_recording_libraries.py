"""Recordings of PyTorch and CuPy, on the heap and on their own allocators."""

import pytest

from gpuheap._base.sizes import parse_size
from support import GiB
from support.devices import in_thread
from support.programs import on_heap, run, run_plain
from support.recordings import header_of, peak_of, rows_of, stacks_of

pytestmark = pytest.mark.gpu


@pytest.fixture
def trace(tmp_path):
    return str(tmp_path / "job.gpuheap")


def test_backward_pass_and_private_pools_are_put_down_to_the_users_lines(trace):
    finished = run("recorded.trains", options=["-o", trace])
    assert peak_of(trace) == finished.summary["peak_live_bytes"]
    stacks, sources = stacks_of(trace), {}
    for row in rows_of(trace, "alloc"):
        stack = stacks[row["stack"]]
        in_backward = any(frame["file"] == "<autograd>" for frame in stack)
        line = [frame["source"] for frame in stack if frame["name"] == "trains"]
        sources.setdefault("backward" if in_backward else row["nbytes"], set()).add(*line)
    assert sources["backward"] == {"loss.backward()"}
    assert sources[77_777_777] == {"raw(77_777_777)"}


def test_observed_libraries_keep_their_allocators(trace):
    plain = in_thread(lambda: run_plain("recorded.with_cupy"))
    finished = run("recorded.with_cupy", options=["--observe", "-o", trace])
    assert finished.result == plain.result().result
    _, cupy_held, _, torch_live, torch_held = finished.result
    assert finished.summary["peak_held_bytes"] == cupy_held + torch_held
    assert peak_of(trace) == finished.summary["peak_live_bytes"] == torch_live
    assert {row["library"] for row in rows_of(trace, "alloc")} == {"torch", "cupy"}
    assert header_of(trace)["observed"]


def test_out_of_memory_accounts_for_the_device(trace):
    message, _ = on_heap("recorded.runs_out", options=["-o", trace])
    assert message.startswith("CUDA out of memory. Tried to allocate")
    table, holders = message.partition("The device's ")[2].split("Largest holders:")
    total, *lines = table.splitlines()
    shares = {line[14:]: parse_size(line[:12]) for line in lines}
    assert (shares["live, torch"], shares["live, cupy"]) == (300 << 20, 200 << 20)
    assert any(what.startswith("the rest of this process") for what in shares)
    assert sum(shares.values()) == pytest.approx(parse_size(total[:-1]), abs=GiB // 4)
    assert "recorded.py" in holders
    assert [row["name"] for row in rows_of(trace, "out_of_memory")] == [message]
