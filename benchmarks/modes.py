"""A process for each allocator, since PyTorch chooses one when it is imported."""

import contextlib
import importlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

PEERS = {
    "default": "",
    "expandable_segments": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}
MODES = ("gpuheap", *PEERS)

Workers = dict[str, ProcessPoolExecutor]


@contextlib.contextmanager
def workers(*modes: str) -> Iterator[Workers]:
    """What is submitted to each process runs with its allocator.

    They start in the background, so wait for an answer from each before timing anything.
    """
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        started = {
            mode: stack.enter_context(ProcessPoolExecutor(1, context, _enter_mode, (mode,)))
            for mode in modes or MODES
        }
        for worker in started.values():
            worker.submit(os.getpid)  # An executor starts its process for its first call.
        yield started


def together(started: Workers, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    futures = {mode: worker.submit(function, *arguments) for mode, worker in started.items()}
    return {mode: future.result() for mode, future in futures.items()}


def one_by_one(started: Workers, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    return {mode: worker.submit(function, *arguments).result() for mode, worker in started.items()}


def choose_allocator(mode: str) -> None:
    """Import PyTorch with that allocator."""
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = PEERS.get(mode, "")
    importlib.import_module("torch")
    if mode == "gpuheap":
        importlib.import_module("gpuheap").install()  # It raises if PyTorch cannot be hooked.


def _enter_mode(mode: str) -> None:
    choose_allocator(mode)
    importlib.import_module("torch").cuda.init()
