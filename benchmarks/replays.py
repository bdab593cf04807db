"""Recorded traces: what each allocator holds for them.

GPUHEAP_BENCH_TABLES may name a folder of further traces.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import gpuheap
from benchmarks.figures import Figure
from benchmarks.modes import PEERS, together, workers
from gpuheap import _core
from gpuheap.trace import read_events, replay

TRACES = Path(__file__).parent / "traces"


def measure() -> Iterator[Figure]:
    paths = sorted(TRACES.glob("*.csv.xz"))
    if tables := os.environ.get("GPUHEAP_BENCH_TABLES"):
        paths += sorted(Path(tables).glob("*.csv"))
    with workers(*PEERS) as peers:
        together(peers, _make_context)
        for path in paths:
            live, ours = _replay_on_gpuheap(path)
            held = ours | {
                peer: worker.submit(_replay_on_pytorch, path).result()
                for peer, worker in peers.items()
            }
            ratios = {who: nbytes / live for who, nbytes in held.items()}
            yield Figure(f"{path.name.partition('.csv')[0]}, held over live", ratios)


def _replay_on_gpuheap(path: Path) -> tuple[int, dict[str, int]]:
    held = {}
    for driver in "host", "cuda":
        device = _core.open_driver(driver, 0)
        with gpuheap.Heap(driver=driver) as heap:
            replay(read_events(path), heap)
            stats, before = heap.stats(), device.free_bytes()
        held[f"gpuheap on {driver}"] = stats.peak_held_bytes
    return stats.peak_live_bytes, held | {"by the driver": device.free_bytes() - before}


def _make_context() -> None:
    import torch

    torch.cuda.synchronize()


def _replay_on_pytorch(path: Path) -> int:
    import torch

    streams, live = {0: torch.cuda.default_stream()}, {}
    torch.cuda.reset_peak_memory_stats()
    for event in read_events(path):
        if event.op == "free":
            del live[event.block]
            continue
        if event.stream not in streams:
            streams[event.stream] = torch.cuda.Stream()
        with torch.cuda.stream(streams[event.stream]):
            live[event.block] = torch.empty(event.nbytes, dtype=torch.uint8, device="cuda")
    held = torch.cuda.max_memory_reserved()
    live.clear()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return held
