"""Compiling and loading gpuheap's own kernels, since its build needs no CUDA toolkit."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from gpuheap._base.paths import get_include
from gpuheap.errors import Error

_ADVICE = "Install it with: pip install 'gpuheap[cu13]', or 'gpuheap[cu12]' for an older driver."

try:
    from cuda.bindings import driver, nvrtc
except ImportError as error:
    raise Error(
        f"On a GPU, arenas and the checker need the package cuda-bindings. {_ADVICE}"
    ) from error


@functools.cache
def compile_kernel(source: bytes, architecture: str) -> bytes:
    """Return machine code, which unlike PTX loads on a driver that is older than NVRTC."""
    try:
        program = _call(nvrtc.nvrtcCreateProgram, source, b"gpuheap.cu", 0, [], [])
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


def architecture_of(ordinal: int) -> str:
    device = _call(driver.cuDeviceGet, ordinal)
    major, minor = (
        _call(driver.cuDeviceGetAttribute, attribute, device)
        for attribute in (
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    return f"sm_{major}{minor}"


@functools.cache
def load_kernel(ordinal: int, source: bytes, name: bytes) -> tuple[Any, Any]:
    """Return the device's primary context, and the kernel in it."""
    image = compile_kernel(source, architecture_of(ordinal))
    context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, ordinal))
    with current(context):
        module = _call(driver.cuModuleLoadData, image)
        return context, _call(driver.cuModuleGetFunction, module, name)


@contextlib.contextmanager
def current(context: Any) -> Iterator[None]:
    _call(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _read(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(_call(get_size, program))
    _call(get_bytes, program, buffer)
    return bytes(buffer)


def _call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        raise Error(f"{function.__name__} failed with {status.name}.")
    return results[0] if results else None


def launch(kernel: Any, shape: tuple[int, ...], stream: int, arguments: object) -> None:
    _call(driver.cuLaunchKernel, kernel, *shape, 0, stream, arguments, 0)
