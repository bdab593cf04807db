"""Launching `kernels.cu`, and auditing what it allocated."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import gpuheap

ALLOCATORS = "gpuheap", "floor", "CUDA"
KERNELS = "allocate", "release", "churn", "audited churn", "forget", "audit"
MIXED = 0
SIZES = {"16 B": 16, "256 B": 256, "4 KiB": 4096, "mixed": MIXED}
HEAP_BYTES = 8 << 30
THREADS = 1 << 20
CHURN_STEPS = 8
ROUNDS = 9


class Tally(NamedTuple):
    blocks: int
    nbytes: int
    nulls: int
    overlaps: int


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as scratch:
        built, source = Path(scratch, "kernels.so"), Path(__file__).with_name("kernels.cu")
        flags = ["-std=c++17", "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(
            ["nvcc", *flags, f"-I{gpuheap.get_include()}", source, "-o", built], check=True
        )
        return ctypes.CDLL(str(built))


def set_builtin_heap() -> None:
    _check(_library().set_builtin_heap(ctypes.c_uint64(HEAP_BYTES)))


class Rig:
    """One allocator, and a pointer for each of `threads` threads."""

    def __init__(self, allocator: str, memory: int, nbytes: int, threads: int) -> None:
        import cupy

        self.allocator, self.memory, self.nbytes, self.threads = allocator, memory, nbytes, threads
        self._pointers = cupy.zeros(threads, "uint64")
        self._shadow = cupy.zeros(2**31 // 64, "uint64")
        self._tally = cupy.zeros(5, "uint64")

    def run(
        self, kernel: str, *, first: int = 0, threads: int | None = None, percent: int = 100
    ) -> float:
        """Return the microseconds that the launch took."""
        arrays = (array.data.ptr for array in (self._pointers, self._shadow, self._tally))
        job = (ctypes.c_uint64 * 8)(
            self.memory, *arrays, first, threads or self.threads, self.nbytes, percent
        )
        milliseconds = ctypes.c_float()
        which = ALLOCATORS.index(self.allocator), KERNELS.index(kernel)
        _check(_library().launch(*which, job, ctypes.byref(milliseconds)))
        return milliseconds.value * 1000

    def audit(self, *, churn_threads: int = 0) -> Tally:
        """Raise if blocks overlap: the live ones, and those of a churn among them.

        Returns what has happened since the last audit.
        """
        self._shadow.fill(0)
        self.run("audit")
        if churn_threads:
            self.run("audited churn", threads=churn_threads)
        tally = Tally(*self._tally.tolist()[:4])
        self._tally.fill(0)
        if tally.overlaps:
            raise AssertionError(f"{self.allocator} gave out {tally.overlaps} overlapping blocks.")
        return tally

    def release(self, percent: int = 100) -> float:
        microseconds = self.run("release", percent=percent)
        self.run("forget", percent=percent)
        return microseconds


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"CUDA failed with error {status}.")
