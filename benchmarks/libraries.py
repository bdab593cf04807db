"""CuPy and Numba on the heap and on their own allocators, and a job that mixes libraries."""

import random
import statistics
import time
import timeit
from collections.abc import Callable, Iterator

import gpuheap
from benchmarks.figures import Figure
from benchmarks.modes import Workers, one_by_one, together, workers
from benchmarks.timing import interleaved, paired_ratio
from gpuheap._base.sizes import parse_size

SIZES = "4KiB", "512KiB", "64MiB"
ROUNDS = 25
PHASES = 6
TIMED_PASSES = range(1, 5)  # The number of a pass is the seed of its shapes.


def measure() -> Iterator[Figure]:
    with workers("gpuheap", "default") as started:
        yield from _mixed_job(started)
        for size in SIZES:
            for stream in "default", "own":
                times = started["gpuheap"].submit(_time_cupy, parse_size(size), stream).result()
                yield Figure(f"cupy.empty, ns, {size}, {stream} stream", times)
        together(started, _time_numba, 1)
        for size in SIZES:
            times = _medians([one_by_one(started, _time_numba, parse_size(size)) for _ in range(5)])
            yield Figure(f"Numba's device_array, ns, {size}", times)


def _medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {who: statistics.median(each[who] for each in rounds) for who in rounds[0]}


def _nanoseconds(function: object, number: int) -> float:
    return timeit.timeit(function, number=number) / number * 1e9


def _time_cupy(nbytes: int, stream: str) -> dict[str, float]:
    import cupy

    pools = {"gpuheap": cupy.get_default_memory_pool(), "CuPy's pool": cupy.cuda.MemoryPool()}

    def on(pool: cupy.cuda.MemoryPool) -> float:
        with cupy.cuda.using_allocator(pool.malloc):
            return _nanoseconds(lambda: cupy.empty(nbytes, cupy.uint8), 5000)

    with cupy.cuda.Stream(null=stream == "default"):
        return _medians([{who: on(pool) for who, pool in pools.items()} for _ in range(ROUNDS)])


def _time_numba(nbytes: int) -> float:
    from numba import cuda

    return _nanoseconds(lambda: cuda.device_array(nbytes, "u1"), 300)


def _mixed_job(started: Workers) -> Iterator[Figure]:
    def timer(mode: str) -> Callable[[int], float]:
        return lambda seed: started[mode].submit(_alternate, seed).result()

    together(started, _alternate, 0)
    seconds = interleaved({mode: timer(mode) for mode in started}, TIMED_PASSES)
    live, held = started["gpuheap"].submit(_heap_peaks).result()
    ratios = {"gpuheap": held / live, "default": started["default"].submit(_pools).result() / live}
    yield Figure("PyTorch and CuPy alternately: peak live, MiB", {"all": live / 2**20})
    yield Figure("held over live", ratios)
    yield Figure("seconds", {mode: sum(each) for mode, each in seconds.items()})
    ratio = paired_ratio(seconds["gpuheap"], seconds["default"])
    yield Figure("paired ratio", {"gpuheap": None, "default": ratio})


def _alternate(seed: int) -> float:
    """Smooth a field with CuPy and train on it with PyTorch, at a size that changes each time."""
    import cupy
    import torch

    sizes = random.Random(seed)
    layers = torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024)
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    start = time.perf_counter()
    for _ in range(PHASES):
        field = cupy.ones((sizes.randrange(300_000, 450_000), 1024), "f4")
        for _ in range(4):
            field = (field[:-2] + field[2:]) * 0.25 + field[1:-1] * 0.5
        batch = torch.from_dlpack(field[::4].copy())
        del field
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        del batch
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _heap_peaks() -> tuple[int, int]:
    stats = gpuheap.heap().stats()
    return stats.peak_live_bytes, stats.peak_held_bytes


def _pools() -> int:
    """Neither pool has given anything back, so what they hold now is their peak."""
    import cupy
    import torch

    return torch.cuda.memory_reserved() + cupy.get_default_memory_pool().total_bytes()
