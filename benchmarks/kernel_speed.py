"""Millions of calls a second to malloc and free in kernels, beside the floor and CUDA's own."""

from collections.abc import Iterator
from statistics import geometric_mean, median
from typing import NamedTuple

import gpuheap
from benchmarks.figures import Figure
from benchmarks.kernel_rig import (
    CHURN_STEPS,
    HEAP_BYTES,
    ROUNDS,
    SIZES,
    THREADS,
    Rig,
    set_builtin_heap,
)

CELLS = "cold", "warm", "churn"
COLD_ROUNDS = 3
BUILTIN_THREADS = 1 << 16
BUILTIN_ROUNDS = 2

# The best of Gallatin 1aa70ad, Ouroboros 9153c55 and mallocMC bffe2aa in each cell, and the floor
# in the same run, by this method on one H200. Their ratio is carried over to the card at hand.
RECORDED_PEER = {
    "16 B": (12630, 13870, 11830),
    "256 B": (13140, 14040, 12070),
    "4 KiB": (285, 7193, 10940),
    "mixed": (1391, 3137, 751),
}
RECORDED_FLOOR = {
    "16 B": (34130, 33610, 35080),
    "256 B": (16970, 17140, 11010),
    "4 KiB": (14470, 14520, 12560),
    "mixed": (15140, 15240, 12340),
}


class Rates(NamedTuple):
    cold: float
    warm: float
    churn: float
    free: float


def measure() -> Iterator[Figure]:
    set_builtin_heap()
    over_peer, over_builtin = [], []
    for name, nbytes in SIZES.items():
        ours, floor = time_arena(nbytes), time_floor(nbytes)
        builtin = _time(Rig("CUDA", 0, nbytes, BUILTIN_THREADS), BUILTIN_ROUNDS)
        for at, cell in enumerate(CELLS):
            peer = RECORDED_PEER[name][at] * _floor_ratio(name, cell, floor)
            over_peer.append(ours[at] / peer)
            over_builtin.append(ours[at] / builtin[at])
            values = {"gpuheap": ours[at], "floor": floor[at], "best peer, scaled": peer}
            values["CUDA"] = builtin[at]
            yield Figure(f"{name}, {cell}", values)
        values = {"gpuheap": ours.free, "CUDA": builtin.free}
        yield Figure(f"{name}, free", values)
    for whom, ratios in ("the best peer", over_peer), ("CUDA", over_builtin):
        yield Figure(f"Geometric mean over {whom}", {"gpuheap": geometric_mean(ratios)})


def _floor_ratio(size: str, cell: str, floor: Rates) -> float:
    """The recorded floor has no cold penalty and this rig's has, which would lower the peers."""
    at = CELLS.index("warm" if cell == "cold" else cell)
    return floor[at] / RECORDED_FLOOR[size][at]


def time_arena(nbytes: int) -> Rates:
    """Each cold round is the first launch on a new arena."""
    runs = []
    for _ in range(COLD_ROUNDS):
        with gpuheap.Heap(driver="cuda") as heap, heap.arena(HEAP_BYTES) as arena:
            runs.append(_time(Rig("gpuheap", arena.handle, nbytes, THREADS), ROUNDS))
            arena.check()
            arena.validate()
    return Rates(*map(median, zip(*runs, strict=True)))


def time_floor(nbytes: int) -> Rates:
    runs = []
    for _ in range(COLD_ROUNDS):
        with gpuheap.Heap(driver="cuda") as heap, heap.alloc(HEAP_BYTES) as memory:
            runs.append(_time(Rig("floor", memory.ptr, nbytes, THREADS), ROUNDS))
    return Rates(*map(median, zip(*runs, strict=True)))


def _time(rig: Rig, rounds: int) -> Rates:
    mallocs, frees, nulls = [], [], 0
    for _ in range(1 + rounds):
        mallocs.append(rig.run("allocate"))
        nulls += rig.audit().nulls
        frees.append(rig.release())
    churn = median(rig.run("churn") for _ in range(rounds)) / CHURN_STEPS
    # The floor never frees, and wraps around in a churn.
    nulls += rig.audit(churn_threads=0 if rig.allocator == "floor" else rig.threads).nulls
    if nulls:
        raise AssertionError(f"{rig.allocator} returned null {nulls} times with memory free.")
    times = mallocs[0], median(mallocs[1:]), churn, median(frees)
    return Rates(*(rig.threads / microseconds for microseconds in times))
