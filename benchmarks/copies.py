"""GB/s between a NumPy array and the device, beside cudaMemcpy."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy

import gpuheap
from benchmarks.figures import Figure
from benchmarks.timing import medians, nanoseconds_each
from gpuheap._base.sizes import format_size

KiB, MiB = 2**10, 2**20
SIZES = [size * KiB for size in (4, 16, 64, 96, 128, 256, 512)]
SIZES += [size * MiB for size in (1, 2, 4, 16, 64, 256, 1024)]
PAUSE_MICROSECONDS = 1000  # Long enough for the copying threads to fall asleep.


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        timer = load_timer(Path(scratch))
    for direction in "upload", "download":
        for kind in "pageable", "pageable, after a pause", "pinned":
            for nbytes in SIZES:
                speeds = from_cpp(timer, direction, kind, nbytes)
                yield _figure(f"{direction}, {kind}", nbytes, speeds)
        for nbytes in 4 * KiB, MiB, 256 * MiB:
            speeds = _from_python(direction, nbytes)
            yield _figure(f"{direction}, pageable, from Python", nbytes, speeds)


def load_timer(folder: Path) -> Callable[..., float]:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    core = Path(gpuheap.get_cmake_dir()).with_name("libgpuheap.so")
    libraries = core, load_nvidia_dynamic_lib("cudart").abs_path
    flags = "-O2", "-shared", "-fPIC", "-I", gpuheap.get_include(), "-o", folder / "copies.so"
    subprocess.run(["c++", *flags, Path(__file__).with_suffix(".cpp"), *libraries], check=True)
    timer = ctypes.CDLL(str(folder / "copies.so")).seconds_a_copy
    timer.restype = ctypes.c_double
    return timer


def from_cpp(
    timer: Callable[..., float], direction: str, kind: str, nbytes: int
) -> dict[str, float]:
    pinned, paused = kind == "pinned", "pause" in kind
    buffer = gpuheap.heap().alloc(nbytes)
    array = _array(nbytes, pinned)
    buffer.upload(array)
    run = functools.partial(
        lambda *rest, ours: timer(ours, *rest),
        *map(ctypes.c_void_p, (buffer.ptr, array.ctypes.data)),
        ctypes.c_size_t(nbytes),
        direction == "upload",
        pinned,
        min(max(32 * MiB // nbytes, 1), 10 if paused else 200),
        PAUSE_MICROSECONDS if paused else 0,
    )
    seconds = medians({"gpuheap": lambda: run(ours=True), "cudaMemcpy": lambda: run(ours=False)})
    return {who: nbytes / each / 1e9 for who, each in seconds.items()}


def _from_python(direction: str, nbytes: int) -> dict[str, float]:
    from cupy.cuda import runtime

    buffer, array = gpuheap.heap().alloc(nbytes), _array(nbytes, pinned=False)
    names = {"buffer": buffer, "array": array, "runtime": runtime, "nbytes": nbytes}
    names |= {"device": buffer.ptr, "host": array.ctypes.data}
    ours, theirs = {
        "upload": (
            "buffer.upload(array); runtime.streamSynchronize(0)",
            "runtime.memcpy(device, host, nbytes, 1); runtime.streamSynchronize(0)",
        ),
        "download": ("buffer.download(array)", "runtime.memcpy(host, device, nbytes, 2)"),
    }[direction]
    repeats = min(max(32 * MiB // nbytes, 1), 200)
    times = nanoseconds_each({"gpuheap": ours, "cudaMemcpy": theirs}, names, repeats)
    return {who: nbytes / each for who, each in times.items()}


def _array(nbytes: int, pinned: bool) -> numpy.ndarray:
    memory = gpuheap.alloc_pinned(nbytes) if pinned else numpy.empty(nbytes, "uint8")
    array = numpy.frombuffer(memory, "uint8")
    array.reshape(-1, 4 * KiB)[:] = numpy.random.default_rng(0).integers(256, size=4 * KiB)
    return array


def _figure(case: str, nbytes: int, speeds: dict[str, float]) -> Figure:
    return Figure(f"GB/s, {case}, {format_size(nbytes)}", speeds)
