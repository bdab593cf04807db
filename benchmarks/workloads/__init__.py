"""Real PyTorch jobs with changing shapes, on random weights so that nothing is downloaded.

Each module has `build()`, which makes the model and returns the job, and `STEPS`, the length of a
pass. A job takes every shape from the generator that it is given, so a seed fixes its shapes.
"""

import functools
import gc
import importlib
import random
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

Job = Callable[[random.Random, int], list[Any]]  # It runs that many steps, and returns its results.


def load(name: str) -> None:
    """Do the slow imports. They make no CUDA context, so a loaded job takes no device memory."""
    _module(name)
    importlib.import_module("torch._dynamo")  # The first optimizer would import it.
    gc.freeze()  # Otherwise the collection before each pass would walk all these modules.


def build(name: str) -> None:
    _job(name)


def run_pass(name: str, seed: int, steps: int | None = None) -> float:
    """Return the seconds that the pass took. Each pass continues the job, and draws its shapes."""
    import torch

    job, steps = _job(name), steps or _module(name).STEPS
    gc.collect()
    torch.cuda.synchronize()
    start = time.perf_counter()
    job(random.Random(seed), steps)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def results_from_the_start(name: str, passes: int) -> list[Any]:
    """Drop the running job, and run a new one for the length of that many passes."""
    _job.cache_clear()
    gc.collect()
    return _new_job(name)(random.Random(0), passes * _module(name).STEPS)


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _new_job(name: str) -> Job:
    import torch

    # cuDNN's attention compiles a plan for each new length, which would hide the allocator's time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(1)
    return _module(name).build()


_job = functools.cache(_new_job)
