"""Time and memory a block as blocks and threads multiply. Without a GPU, gpuheap runs alone."""

import ctypes
import functools
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gpuheap
from benchmarks.figures import Figure
from benchmarks.modes import workers
from benchmarks.timing import medians
from gpuheap._adapters.torch import build

HERE = Path(__file__).parent
FEWER, MORE = 100_000, 1_000_000
THREADS = 1, 8
ROUNDS = 3

# The fields of scale::PerBlock.
FIELDS = (
    "ns to allocate",
    "ns to replace one of 1,000",
    "ns to replace any",
    "ns to free",
    "bytes of host memory a block",
    "held over live",
)


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        results = {"gpuheap": _run(_compile_gpuheap(Path(scratch, "gpuheap.so")))}
        if gpuheap.heap().driver == "cuda":
            with workers("default") as started:
                peer = started["default"].submit(_run_pytorch, Path(scratch, "pytorch.so"))
                results["PyTorch"] = peer.result()

    def row(*key: object) -> dict[str, float]:
        return {who: figures[key] for who, figures in results.items()}

    for what in FIELDS:
        for count in FEWER, MORE:
            yield Figure(f"{what}, {count:,} live", row(what, count))
    for threads in THREADS:
        yield Figure(f"ns a pair, threads: {threads}", row("ns a pair", threads))


def _compile_gpuheap(library: Path) -> Path:
    core = Path(gpuheap.get_cmake_dir()).with_name("libgpuheap.so")
    flags = "-std=c++20", "-O2", "-shared", "-fPIC", "-I", HERE.parent / "cpp", "-o", library
    subprocess.run(["c++", *flags, HERE / "scale_gpuheap.cpp", core], check=True)
    return library


def _run_pytorch(library: Path) -> dict[tuple, float]:
    build.compile_library(build.installed_pytorch(), HERE / "scale_pytorch.cpp", library)
    return _run(library)


def _run(library: Path) -> dict[tuple, float]:
    loads = ctypes.CDLL(str(library))
    loads.nanoseconds_a_pair.restype = ctypes.c_double

    def with_live_blocks(count: int) -> dict[tuple, float]:
        fields = (ctypes.c_double * len(FIELDS))()
        loads.with_live_blocks(ctypes.c_size_t(count), fields)
        return {(what, count): value for what, value in zip(FIELDS, fields, strict=True)}

    rounds = [with_live_blocks(FEWER) | with_live_blocks(MORE) for _ in range(ROUNDS)]
    figures = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
    times = medians({str(n): functools.partial(loads.nanoseconds_a_pair, n) for n in THREADS})
    return figures | {("ns a pair", n): times[str(n)] for n in THREADS}
