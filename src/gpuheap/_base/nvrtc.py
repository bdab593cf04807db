"""Compiles gpuheap's own kernels when they are first used, so that its build needs no toolkit."""

import functools
import os
from typing import Any

from gpuheap import _core
from gpuheap._base.paths import get_include
from gpuheap.errors import Error

_ADVICE = (
    "Install it with: pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*', or for a CUDA "
    "12 driver: pip install 'cuda-bindings==12.9.*' nvidia-cuda-nvrtc-cu12"
)

# cuda.core has a shorter way to compile, but importing it would load gpuheap's adapter for it,
# which opens every GPU's pages to its peers.
try:
    from cuda.bindings import nvrtc
except ImportError as error:
    raise Error(
        f"On a GPU, arenas and the checker need the package cuda-bindings. {_ADVICE}"
    ) from error


@functools.cache
def load_kernel(device: int, source: bytes, name: str) -> _core.CudaKernel:
    return _core.load_kernel(device, compile_kernel(source, architecture_of(device)), name)


def architecture_of(device: int) -> str:
    return f"sm_{_core.compute_capability(device)}"


@functools.cache
def compile_kernel(source: bytes, architecture: str) -> bytes:
    """Return machine code, which unlike PTX loads on a driver that is older than NVRTC."""
    try:
        (program,) = _call(nvrtc.nvrtcCreateProgram, source, b"gpuheap.cu", 0, [], [])
    except (RuntimeError, OSError) as error:
        raise Error(
            f"On a GPU, arenas and the checker need NVRTC, which did not load. {_ADVICE}"
        ) from error
    options = [b"-std=c++17", f"-arch={architecture}".encode(), os.fsencode(f"-I{get_include()}")]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            said = log.decode(errors="replace").rstrip("\0")
            raise Error(f"NVRTC cannot compile gpuheap's kernel for {architecture}:\n{said}")
        return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(*_call(get_size, program))
    _call(get_bytes, program, buffer)
    return bytes(buffer)


def _call(function: Any, *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status:
        raise Error(f"{function.__name__} failed with {status.name}.")
    return list(results)
