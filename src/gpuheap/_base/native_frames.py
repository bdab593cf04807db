"""From the offsets that cpp/record/native_stacks.cpp stores to frames, and whose each one is."""

import functools
import os
import re
from pathlib import PurePath

from gpuheap import _core
from gpuheap._base.frames import NATIVE, Frame, library_of
from gpuheap._base.symbols import Module, warn_once

_LONGEST_FUNCTION = 200  # The name of a template's instance can fill a screen.
_CUDA_LIBRARIES = "cublas|cudnn|cudss|cufft|curand|cusolver|cusparse|cutensor|nccl|npp|nvjpeg"


def _patterns(**of_library: str) -> dict[str, re.Pattern[str]]:
    return {library: re.compile(pattern) for library, pattern in of_library.items()}


# The first pattern that is found names the library, by its group if it has one.
_MODULES = _patterns(
    gpuheap=r"/libgpuheap[^/]*$",
    cudart=r"/lib(?:cuda|cuda-driver|cudart|cupti|nvidia-[\w-]+)\.so[^/]*$",
    named=rf"/lib({_CUDA_LIBRARIES}|cufile|nvinfer|nvrtc|nvshmem|torch|c10)[^/]*\.so[^/]*$",
    python=r"/(?:lib)?python3[^/]*$",
    system=r"^(?:/usr)?/lib(?:64)?/|/lib(?:c|stdc\+\+|c\+\+|gcc_s|i?omp5?|gomp|[at]san)\.so[^/]*$",
)
_SOURCES = _patterns(
    thrust=r"/thrust/.+\.(?:h|inl)$",
    cub=r"/cub/.+\.cuh$",
    cudart=r"\.cudafe1\.|/cuda_runtime(?:_api)?\.h$|/include/crt/|/targets/[^/]+-linux/include/"
    r"|/cuda(?:-[\d.]+)?/include/(?:cuda|cccl)/|/cuda/(?:std/|experimental/)?__\w+/",
    system=r"^/usr/(?:local/)?include/|/include/c\+\+/|/lib(?:64)?/(?:gcc|clang)/|/sysroot/",
)
# These are as the linker has them. One of C++ begins with its namespace, if it is in one.
_SYMBOLS = _patterns(
    thrust=r"^_ZZ?N[KRO]*6thrust",
    cub=r"^_ZZ?N[KRO]*3cub",
    named=rf"^({_CUDA_LIBRARIES})[A-Z]",
    cudart=r"^(?:cuda[A-Z]|__cuda|libcudart_static)|^_ZZ?N[KRO]*(?:4cuda|6cudart)|__device_stub_"
    r"|^_ZL?\d+(?:__)?cuda(?:Free|Host|Launch|Malloc|Mem)",
    system=r"^_start$|^_ZZ?N?[KRO]*(?:S[abdiost]|9__gnu_cxx)",
)


def frames_at(stored: Frame, caller: Frame | None) -> list[Frame]:
    """Return one frame, or several where calls were inlined, with the outermost first."""
    module = Module(stored.file, int(stored.function.removeprefix(NATIVE)))
    frames = _frames_at(module, stored.line)
    # The insides of a library that is linked statically have any names, or none.
    linked = caller.library if caller and caller.file == frames[0].file == module.path else None
    if linked and re.fullmatch(_CUDA_LIBRARIES, linked):
        return [frames[0]._replace(library=linked)]
    return frames


@functools.cache
def _frames_at(module: Module, offset: int) -> list[Frame]:
    library = _whose(module.path, _MODULES) or library_of(module.path)
    if library is None and (lines := module.lines_at(offset)):
        return [
            Frame(file, line, _function(symbol), _whose(file, _SOURCES) or library_of(file))
            for file, line, symbol in lines
        ]
    if symbol := module.symbol_at(offset):
        return [Frame(module.path, 0, _function(symbol), library or _whose(symbol, _SYMBOLS))]
    # Code with no name may well be a static cudart's, so it is never taken for the user's.
    if library is None:
        warn_once(
            f"Some calls in {module.path} have no name. Build it with -g, and keep its symbols."
        )
    return [Frame(module.path, 0, f"{offset:#x}", library or PurePath(module.path).name)]


def _whose(text: str, patterns: dict[str, re.Pattern[str]]) -> str | None:
    for library, pattern in patterns.items():
        if found := pattern.search(text):
            return found[1] if pattern.groups else library
    return None


def _function(symbol: str) -> str:
    if symbol.startswith("_Z"):  # The demangler would take a plain name such as "f" for a type.
        symbol = os.fsdecode(_core.demangle(os.fsencode(symbol)))
    return symbol[:_LONGEST_FUNCTION]
