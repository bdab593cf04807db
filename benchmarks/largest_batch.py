"""The largest batch of a changing-shape job that trains in a fixed amount of device memory.

The rest of the card is really taken, because the allocators read a memory fraction differently.
"""

import gc
import random
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.modes import one_by_one, together, workers

BUDGET = 16 * 2**30
LENGTHS = random.Random(1).choices(range(16, 129), k=12)
SURELY_TOO_LARGE = 4096


def measure() -> Iterator[Figure]:
    with workers() as started:
        together(started, _fits, 512)  # Loads the kernels, which take memory too.
        found = one_by_one(started, _search)
        yield Figure("Largest batch in 16 GiB", {mode: batch for mode, (batch, _) in found.items()})
        percent = {mode: 100 * share for mode, (_, share) in found.items()}
        yield Figure("Percent of the 16 GiB that is live", percent)


def _search() -> tuple[int, float]:
    import torch

    from gpuheap import _core

    driver = _core.open_driver("cuda", 0)
    size = (driver.free_bytes() - BUDGET) // 2**21 * 2**21
    ballast = driver.allocate_segment(size)
    assert ballast is not None
    fits, fails = 1, SURELY_TOO_LARGE
    live = 0
    while fails - fits > 1:
        batch = (fits + fails) // 2
        torch.cuda.reset_peak_memory_stats()
        if _fits(batch):
            fits, live = batch, torch.cuda.max_memory_allocated()
        else:
            fails = batch
    driver.free_segment(ballast, size)
    assert fails < SURELY_TOO_LARGE
    return fits, live / BUDGET


def _fits(batch: int) -> bool:
    import torch

    try:
        _train(batch)
        fits = True
    except torch.cuda.OutOfMemoryError:
        fits = False
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    return fits


def _train(batch: int) -> None:
    import torch

    from benchmarks.workloads.common import encoder

    model = encoder(width=512, layers=6)
    optimizer = torch.optim.AdamW(model.parameters())
    for length in LENGTHS:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(torch.randn(batch, length, 512, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
