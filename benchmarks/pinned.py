"""The pinned heap beside CuPy's and PyTorch's pools: time from Python, and memory held."""

import os
import random
from collections.abc import Callable, Iterator
from pathlib import Path

import gpuheap
from benchmarks.figures import Figure
from benchmarks.timing import nanoseconds_each
from gpuheap._base.sizes import parse_size

EQUAL = [129_500_000] * 40
VARIED = [random.Random(seed).randrange(64_000_000, 256_000_000) for seed in range(16)]


def measure() -> Iterator[Figure]:
    import cupy
    import torch

    pool = cupy.cuda.PinnedMemoryPool()
    for size in "4KiB", "512KiB", "64MiB":
        names = {"gpuheap": gpuheap, "pool": pool, "torch": torch, "nbytes": parse_size(size)}
        statements = {
            "gpuheap": "gpuheap.alloc_pinned(nbytes)",
            "CuPy": "pool.malloc(nbytes)",
            "PyTorch": "torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)",
        }
        times = nanoseconds_each(statements, names, repeats=20000)
        yield Figure(f"ns to allocate and free, {size}", times)

    pools = {
        "gpuheap": (gpuheap.alloc_pinned, gpuheap.trim_pinned),
        "CuPy": (pool.malloc, pool.free_all_blocks),
        "PyTorch": (
            lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, pin_memory=True),
            torch._C._host_emptyCache,
        ),
    }
    for what, sizes in ("40 of 129.5 MB", EQUAL), ("16 of 64 to 256 MB", VARIED):
        ratios = {who: _held_over_live(*calls, sizes) for who, calls in pools.items()}
        yield Figure(f"held over live, by the kernel's count, {what}", ratios)


def _held_over_live(allocate: Callable, release: Callable, sizes: list[int]) -> float:
    release()
    before = _resident_bytes()
    live = [allocate(nbytes) for nbytes in sizes]
    held = _resident_bytes() - before
    live.clear()
    release()
    return held / sum(sizes)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
