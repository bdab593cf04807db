"""Compiles each kernel once for all the programs that run on one simulator."""

import functools
import os
import zlib
from pathlib import Path


@functools.cache
def share_between_programs():
    """Loading and running NVRTC takes a third of a checked program's time."""
    if (folder := os.environ.get("SIMULATED_KERNEL_FOLDER")) is None:
        return
    from gpuheap._base import nvrtc

    compile_anew = nvrtc.compile_kernel

    def compile_once(source, architecture):
        image = Path(folder, f"{zlib.crc32(source)}.{architecture}")
        if not image.exists():
            unfinished = image.with_suffix(f".{os.getpid()}")
            unfinished.write_bytes(compile_anew(source, architecture))
            unfinished.replace(image)
        return image.read_bytes()

    nvrtc.compile_kernel = compile_once
