"""Handing 100 tensors to another process, beside PyTorch's own allocator."""

import functools
import pickle
import time
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from benchmarks.figures import Figure
from benchmarks.modes import Workers, workers
from benchmarks.timing import medians
from gpuheap._base.sizes import parse_size

COUNT = 100
MODES = ("gpuheap", "default")

_sent: list[Any] = []


def measure() -> Iterator[Figure]:
    with workers(*MODES) as senders, workers(*MODES) as receivers:
        for size in "4KiB", "256KiB", "4MiB":
            hand_over = functools.partial(_hand_over, senders, receivers, parse_size(size))
            seconds = medians({mode: functools.partial(hand_over, mode) for mode in MODES}, 3)
            yield Figure(f"seconds to send, open, read and drop {COUNT} tensors of {size}", seconds)


def _hand_over(senders: Workers, receivers: Workers, nbytes: int, mode: str) -> float:
    pickled, sending = senders[mode].submit(_send, nbytes).result()
    return sending + receivers[mode].submit(_receive, pickled).result()


def _send(nbytes: int) -> tuple[bytes, float]:
    import torch

    _sent.clear()
    torch.cuda.ipc_collect()
    _sent.extend(torch.ones(nbytes, dtype=torch.uint8, device="cuda") for _ in range(COUNT))
    torch.cuda.synchronize()
    start = time.perf_counter()
    pickled = bytes(ForkingPickler.dumps(_sent))
    return pickled, time.perf_counter() - start


def _receive(pickled: bytes) -> float:
    import torch

    start = time.perf_counter()
    tensors = pickle.loads(pickled)
    total = torch.stack([tensor[-1] for tensor in tensors]).sum().item()
    del tensors
    seconds = time.perf_counter() - start
    if total != COUNT:
        raise RuntimeError(f"The last bytes of {COUNT} tensors of ones added up to {total}.")
    return seconds
