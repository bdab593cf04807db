"""Programs under a context other than the primary one. Each counts what went wrong."""

import cupy
import cupyx
import torch
from cuda.bindings import driver
from gpu_programs.common import stall


def pinned_batches():
    arrived = torch.zeros(8, 1 << 18, device="cuda")
    for _ in range(2):
        stall()
        for i in range(8):
            arrived[i].copy_(torch.full((1 << 18,), float(i)).pin_memory(), non_blocking=True)
        torch.cuda.synchronize()
    return sum(value != i for i, value in enumerate(arrived[:, 0].tolist()))


def enter_green_context():
    torch.ones(1, device="cuda")
    green = torch.cuda.green_contexts.GreenContext.create(32, 0)
    green.set_context()
    return green


def green_context():
    _green = enter_green_context()
    return pinned_batches()


def green_work_on_a_freed_tensor():
    """Only the green context's default stream has work, and another library wants the memory."""
    _green, wrong = enter_green_context(), 0
    for _ in range(2):
        source = torch.ones(16 << 20, device="cuda")
        stall()
        doubled = source * 2
        del source
        with cupy.cuda.Stream(non_blocking=True) as other:
            cupy.zeros(16 << 20, "float32")
        other.synchronize()
        wrong += int((doubled != 2).sum())
    return wrong


def own_context():
    driver.cuInit(0)
    status, _context = driver.cuCtxCreate(None, 0, 0)
    assert int(status) == 0
    staged = cupyx.empty_pinned(1 << 20, "float32")
    staged[:] = 4
    array = cupy.asarray(staged)
    unaccounted = cupy.get_default_memory_pool().used_bytes() != array.nbytes
    return pinned_batches() + int((array != 4).sum()) + unaccounted
