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
    """Start the processes together. What is submitted to each runs with its allocator."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        started = {
            mode: stack.enter_context(ProcessPoolExecutor(1, context, _enter_mode, (mode,)))
            for mode in modes or MODES
        }
        together(started, os.getpid)
        yield started


def together(started: Workers, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    futures = {mode: worker.submit(function, *arguments) for mode, worker in started.items()}
    return {mode: future.result() for mode, future in futures.items()}


def in_turn(started: Workers, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    return {mode: worker.submit(function, *arguments).result() for mode, worker in started.items()}


def _enter_mode(mode: str) -> None:
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = PEERS.get(mode, "")
    torch = importlib.import_module("torch")
    if mode == "gpuheap":
        importlib.import_module("gpuheap").install()  # It raises if PyTorch cannot be hooked.
    torch.cuda.init()
