"""Whole jobs under the checker, beside `gpuheap run` and compute-sanitizer."""

import hashlib
import math
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import launchers, workloads
from benchmarks.figures import Figure
from benchmarks.jobs import TIMED_PASSES, WARM_UP
from benchmarks.launched_worker import LaunchedWorker
from benchmarks.modes import one_by_one, together
from benchmarks.timing import interleaved, paired_ratio
from benchmarks.workloads import run_pass

MODES = "default", "precise"
# The modes that share the card with `gpuheap run` at a time. Three of the last job would fill it.
GROUPS = {
    "resnet_multiscale": [["default", "precise"]],
    "llama_generate": [["default", "precise"]],
    "gpt2_varlen": [["default"], ["precise"]],
}
FEW_STEPS = {"resnet_multiscale": 2, "llama_generate": 1, "gpt2_varlen": 2}
# These are not timed, and are there to show false alarms. The last is JAX's.
_PASS = "from benchmarks.workloads import run_pass; run_pass"
UNTIMED = {
    "sharded": ["-c", f"{_PASS}('sharded', 1, 5)"],
    "serving": ["-c", f"{_PASS}('serving', 1, 20)"],
    "flax": ["-c", "from benchmarks.flax_job import train; train(['1'])"],
}

Workers = dict[str, LaunchedWorker]


def measure() -> Iterator[Figure]:
    deadline = launchers.Deadline(420, each=100)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        started = {job: _start(job, folder, deadline, stack) for job in GROUPS}
        # No import may run beside a timed pass, so the card is free for the other jobs meanwhile.
        loading = [
            worker.submit(workloads.load, job)
            for job, workers in started.items()
            for worker in workers.values()
        ]
        loading += [
            started[job][mode].submit(workloads.build, job)
            for job in GROUPS
            for mode in ("run", *MODES)
        ]
        yield from _untimed(folder, deadline)
        wait(loading)

        short = {}
        for job, workers in started.items():
            yield from _compare(job, workers, folder)
            short_pass = run_pass, job, WARM_UP, FEW_STEPS[job]
            workers["run"].submit(*short_pass)
            short[job] = workers["run"].submit(*short_pass).result()
            workers["run"].close()
        yield from _under_sanitizer(started, short)
        _close([worker for workers in started.values() for worker in workers.values()])


def _untimed(folder: Path, deadline: launchers.Deadline) -> Iterator[Figure]:
    processes = {}
    for job, words in UNTIMED.items():
        launcher = launchers.under_gpuheap("default", folder / f"{job}, default.json")
        processes[job] = launchers.Process([*launcher, "--", sys.executable, *words])
    for job, process in processes.items():
        yield _verdict(f"{job}, default", process.finish(deadline.next_wait()), folder)


def _close(workers: list[LaunchedWorker]) -> None:
    """Each takes seconds to end."""
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(LaunchedWorker.close, workers))


def _start(job: str, folder: Path, deadline: launchers.Deadline, stack: ExitStack) -> Workers:
    commands = {
        mode: launchers.under_gpuheap(mode, folder / f"{job}, {mode}.json")
        for mode in ("run", *MODES)
    }
    if shutil.which("compute-sanitizer"):
        commands |= dict.fromkeys(launchers.POOLS, launchers.under_sanitizer("--print-limit=5"))
    workers = {}
    for name, command in commands.items():
        variables = launchers.POOLS.get(name, {})
        workers[name] = LaunchedWorker(folder / f"{job}, {name}", command, variables, deadline)
        stack.callback(workers[name].close)
    return workers


def _compare(job: str, workers: Workers, folder: Path) -> Iterator[Figure]:
    held: dict[str, float] = {}
    digests: dict[str, str | float] = {}
    for index, modes in enumerate(GROUPS[job]):
        group = {name: workers[name] for name in ("run", *modes)}
        # `run` is in every group, and must not meet shapes again that are new to the checker.
        warm_up, *seeds = (100 * index + seed for seed in (WARM_UP, *TIMED_PASSES))
        print(f"{job}, seconds to warm up:", together(group, run_pass, job, warm_up), flush=True)
        timers = {name: partial(_time_pass, worker, job) for name, worker in group.items()}
        seconds = interleaved(timers, seeds)
        print(f"{job}, seconds:", seconds, flush=True)
        # Only the first group counts, since the deterministic pass has a peak of its own.
        held = held or one_by_one(group, _peak_held_bytes)
        undigested = {name: worker for name, worker in group.items() if name not in digests}
        digests |= together(undigested, _digest_of_results, job)
        _close([workers[mode] for mode in modes])
        for mode in modes:
            ratio = paired_ratio(seconds[mode], seconds["run"])
            yield Figure(f"{job}, time in the mode {mode}", {"Over run": ratio})
            yield _verdict(f"{job}, {mode}", workers[mode].close(), folder)

    yield Figure(f"{job}, peak held bytes", {"Over run": held["default"] / held["run"]})
    same = {mode: int(digests[mode] == digests["run"]) for mode in MODES}
    if not all(same.values()):  # If this differs too, the job is to blame and not the checker.
        again = workers["run"].submit(_digest_of_results, job).result()
        same["run again"] = int(again == digests["run"])
    yield Figure(f"{job}, results are those of run, bit for bit", same)


def _time_pass(worker: LaunchedWorker, job: str, seed: int) -> float:
    return worker.submit(run_pass, job, seed).result()


def _verdict(name: str, output: str, folder: Path) -> Figure:
    result = launchers.read_result(folder / f"{name}.json")
    findings = result.get("findings", [])
    complaints = [finding for finding in findings if finding["severity"] != "advice"]
    whole = result.get("complete", False) and result["returncode"] == 0
    if findings or not whole:
        gaps = result.get("unchecked", []) + result.get("notes", [])
        launchers.explain(" ".join([f"{name}:", *gaps]), findings[:10], "" if whole else output)
    counts = {"errors and warnings": len(complaints), "advice": len(findings) - len(complaints)}
    counts |= {key: result.get(key, 0) for key in ("suspicions", "checked_blocks", "watched_calls")}
    return Figure(name, counts | {"checked throughout": int(whole)})


def _under_sanitizer(started: dict[str, Workers], short: dict[str, float]) -> Iterator[Figure]:
    sanitized = {
        job: {pools: workers[pools] for pools in launchers.POOLS if pools in workers}
        for job, workers in started.items()
    }
    warming = [
        worker.submit(run_pass, job, WARM_UP, FEW_STEPS[job])
        for job, workers in sanitized.items()
        for worker in workers.values()
    ]
    print("compute-sanitizer, seconds to warm up:", [each.result() for each in warming], flush=True)
    for job, workers in sanitized.items():
        seconds = dict.fromkeys(launchers.POOLS, math.nan)
        seconds |= one_by_one(workers, run_pass, job, WARM_UP, FEW_STEPS[job])
        ratios = {pools: each / short[job] for pools, each in seconds.items()}
        yield Figure(f"{job}, a short pass under compute-sanitizer, over run's", ratios)


def _peak_held_bytes() -> int:
    import torch

    return torch.cuda.max_memory_reserved()


def _digest_of_results(job: str) -> str:
    """The timed passes would not do: their kernels add in an order that varies.

    Since 2.10, PyTorch needs no CUBLAS_WORKSPACE_CONFIG for this. Leave it unset, because it slows
    every matrix product on the host, and the checker's share of the time would then look smaller.
    """
    import torch

    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # It would cover the poison.
    try:
        results = workloads.results_from_the_start(job, passes=3)
    finally:
        torch.use_deterministic_algorithms(False)
    digest = hashlib.sha256()
    for tensor in results:
        if not tensor.isfinite().all():
            raise FloatingPointError("The job diverged, so equal results would prove nothing.")
        digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()
