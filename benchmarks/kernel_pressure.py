"""How much of an arena kernels can use, and how fast they are when it is full or fragmented."""

from collections.abc import Iterator
from statistics import median

import gpuheap
from benchmarks.figures import Figure
from benchmarks.kernel_rig import CHURN_STEPS, HEAP_BYTES, MIXED, ROUNDS, SIZES, THREADS, Rig
from gpuheap._base.sizes import format_size
from gpuheap.arenas import Arena

MEAN_MIXED_BYTES = 2056


def measure() -> Iterator[Figure]:
    with gpuheap.Heap(driver="cuda") as heap:
        for arena_bytes in 64 << 20, 256 << 20, HEAP_BYTES:
            with heap.arena(arena_bytes) as arena:
                for name, nbytes in (SIZES | {"1 MiB": 1 << 20}).items():
                    yield _usable(arena, name, nbytes)
        with heap.arena(HEAP_BYTES) as arena:
            for name, nbytes in SIZES.items():
                yield from _under_pressure(arena, name, nbytes)
                arena.check()
                arena.validate()


def _rig(arena: Arena, nbytes: int) -> Rig:
    """With threads that ask for the whole arena between them, which is more than fits."""
    threads = arena.stats().held_bytes // (nbytes or MEAN_MIXED_BYTES)
    return Rig("gpuheap", arena.handle, nbytes, threads)


def _usable(arena: Arena, name: str, nbytes: int) -> Figure:
    """The most that one launch gets from an empty arena with no null, by bisection."""
    rig, held = _rig(arena, nbytes), arena.stats().held_bytes
    fits, fails, usable = 0, rig.threads, 0
    for _ in range(10):
        arena.reset()
        rig.run("forget")
        threads = (fits + fails) // 2
        rig.run("allocate", threads=threads)
        if (tally := rig.audit()).nulls:
            fails = threads
        else:
            fits, usable = threads, tally.nbytes
    what = f"{name}, percent of {format_size(held)} before the first null"
    return Figure(what, {"gpuheap": 100 * usable / held})


def _under_pressure(arena: Arena, name: str, nbytes: int) -> Iterator[Figure]:
    arena.reset()
    rig = _rig(arena, nbytes)
    times = [(rig.run("allocate", threads=THREADS), rig.release())[0] for _ in range(1 + ROUNDS)]
    warm = THREADS / median(times[1:])

    def figure(what: str, rate: float, nulls: int) -> Figure:
        values = {"gpuheap": rate, "warm": warm, "nulls": nulls}
        return Figure(f"{name}, {what}", values)

    # From here on, there is a thread for every slot. Mixed sizes have no one number of slots.
    rig.run("allocate")
    slots = rig.audit().blocks
    arena.reset()
    rig = Rig("gpuheap", arena.handle, nbytes, slots * 95 // 100 if nbytes == MIXED else slots)

    other = _rig(arena, 48 if nbytes > 256 else 3072)
    other.run("allocate")
    other.audit()
    other.release()
    del other
    yield figure("filling it after another size", rig.threads / _fill(rig), rig.audit().nulls)

    rig.release(percent=99)
    freed = rig.threads - rig.audit().blocks
    yield figure("refill after 1% survive", freed / _fill(rig, percent=99), rig.audit().nulls)

    rig.release(percent=5 if nbytes == MIXED else 10)
    yield figure("churn at 90% full, with random holes", *_churn(rig))

    rig.release()
    rig.run("allocate", threads=slots * 9 // 10)
    yield figure("churn at 90% full, freshly filled", *_churn(rig))


def _fill(rig: Rig, percent: int = 100) -> float:
    """In launches as large as the warm one, so that the cost of launching weighs the same."""
    return sum(
        rig.run("allocate", first=first, threads=min(THREADS, rig.threads - first), percent=percent)
        for first in range(0, rig.threads, THREADS)
    )


def _churn(rig: Rig) -> tuple[float, int]:
    microseconds = median(rig.run("churn", threads=THREADS) for _ in range(ROUNDS))
    return THREADS * CHURN_STEPS / microseconds, rig.audit(churn_threads=THREADS).nulls
