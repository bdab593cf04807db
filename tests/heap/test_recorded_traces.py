"""Real jobs' traces, on the host driver. `make bench` has the figures; this guards the logic."""

from pathlib import Path

import pytest

from gpuheap.trace import read_events, replay

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("job", ["gpt2_varlen", "llama_generate", "resnet_multiscale"])
def test_trace_replays_under_a_limit_that_plain_segments_exceed(host, job):
    events = list(read_events(ROOT / "benchmarks" / "traces" / f"{job}.csv.xz"))
    plain = host.heap(stitch=False)
    replay(events, plain)
    plain.close()
    limit = (plain.stats().peak_live_bytes + plain.stats().peak_held_bytes) // 2

    stitching = host.heap(limit=limit)
    replay(events, stitching)
    assert stitching.stats().peak_live_bytes == plain.stats().peak_live_bytes
    assert stitching.stats().stitched_allocations > 0
