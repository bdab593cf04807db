"""Whole jobs under each allocator: what they hold, and how long they take, also when recorded."""

import gc
import random
import tempfile
import time
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.modes import MODES, PEERS, in_turn, together, workers

# GiB under the most wasteful allocator. It decides how many can share the card.
MOST_HELD = {
    "gpt2_varlen": 38,
    "llama_generate": 12,
    "resnet_multiscale": 12,
    "distillation": 19,
    "sharded": 16,
}
ON_SEVERAL_STREAMS = "distillation", "sharded"
TIMED_PASSES = 3


def measure(job: str) -> Iterator[Figure]:
    times: dict[str, list[float]] = {mode: [] for mode in MODES}
    watched: dict[str, list[float]] = {label: [] for label in WATCHED}
    memory: dict[str, dict[str, int]] = {}
    with workers() as started:
        at_once = max(started["gpuheap"].submit(_free_gib).result() // MOST_HELD[job], 1)
        for first in range(0, len(MODES), at_once):
            group = {mode: started[mode] for mode in MODES[first : first + at_once]}
            together(group, run_pass, job)
            # One at a time and in rotation, so that a drift of the machine hits all alike.
            for _ in range(TIMED_PASSES):
                for mode, seconds in in_turn(group, run_pass, job).items():
                    times[mode].append(seconds)
                for label, (mode, watched_pass) in WATCHED.items():
                    if mode in group and job not in ON_SEVERAL_STREAMS:
                        watched[label].append(group[mode].submit(watched_pass, job).result())
            memory |= in_turn(group, _release_memory)

    live = memory["gpuheap"]["requested"]
    held = {mode: use["held"] / live for mode, use in memory.items()}
    by_driver = {mode: use["by_driver"] / live for mode, use in memory.items()}
    yield Figure("peak live, MiB", {"all": live / 2**20})
    for what, ratios in ("held over live", held), ("the same by the driver's count", by_driver):
        if job in ON_SEVERAL_STREAMS:
            met = ratios["gpuheap"] < ratios["expandable_segments"]
            yield Figure(what, ratios, "less than expandable_segments", met)
        else:
            yield Figure(what, ratios, "at most 1.02", ratios["gpuheap"] <= 1.02)
    fastest = {mode: min(seconds) for mode, seconds in times.items()}
    met = fastest["gpuheap"] <= 1.02 * min(fastest[peer] for peer in PEERS)
    yield Figure("seconds, fastest warm pass", fastest, "at most 1.02 times the best peer", met)
    yield Figure("seconds, slowest warm pass", {mode: max(each) for mode, each in times.items()})
    yield Figure("seconds, first warm pass", {mode: each[0] for mode, each in times.items()})
    if all(watched.values()):
        ratios = {label: min(each) / fastest[WATCHED[label][0]] for label, each in watched.items()}
        met = ratios["gpuheap"] <= 1.03
        yield Figure("time with stacks recorded, over without", ratios, "at most 1.03", met)


def prepare_pass() -> None:
    import torch

    random.seed(1)
    torch.manual_seed(1)
    torch.set_default_device("cuda")
    gc.collect()


def run_pass(job: str, *steps: int) -> float:
    import torch

    from benchmarks import workloads

    prepare_pass()
    start = time.perf_counter()
    getattr(workloads, job)(*steps)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _recorded_pass(job: str) -> float:
    import gpuheap

    with tempfile.TemporaryDirectory() as folder, gpuheap.record(f"{folder}/job.gpuheap"):
        return run_pass(job)


def _pass_with_history(job: str) -> float:
    import torch

    torch.cuda.memory._record_memory_history(stacks="python")
    seconds = run_pass(job)
    torch.cuda.memory._record_memory_history(None)
    return seconds


WATCHED = {
    "gpuheap": ("gpuheap", _recorded_pass),
    "PyTorch's history": ("default", _pass_with_history),
}


def _free_gib() -> int:
    import torch

    return torch.cuda.mem_get_info()[0] // 2**30


def _release_memory() -> dict[str, int]:
    """No allocator has given anything back yet, so what the driver regains now was its peak."""
    import torch

    use = {
        "held": torch.cuda.max_memory_reserved(),
        "requested": torch.cuda.memory_stats()["requested_bytes.all.peak"],
    }
    before = torch.cuda.mem_get_info()[0]
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    regained = torch.cuda.mem_get_info()[0] - before
    return use | {"by_driver": regained + torch.cuda.memory_reserved()}
