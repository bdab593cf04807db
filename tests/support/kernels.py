"""Running `arena_kernels.cu` on either driver: through NVRTC on a GPU, as C++ on the host."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import gpuheap
from support.compilers import compile_object

SOURCE = Path(__file__).with_name("arena_kernels.cu")
THREADS = 96


@functools.cache
def _host_library():
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        code = compile_object(SOURCE.read_text(), (gpuheap.get_include(),), "-std=c++17")
        subprocess.run(["c++", "-shared", code, "-o", built], check=True)
        return ctypes.CDLL(built)


@functools.cache
def gpu_module():
    import cupy

    options = "-std=c++17", f"-I{gpuheap.get_include()}"
    return cupy.RawModule(code=SOURCE.read_text(), options=options)


def launcher(driver):
    """Return `launch(kernel, arena, words)`, which gives each word a thread and returns theirs."""

    def launch(kernel, arena, words):
        words = np.array(words, np.uint64)
        if driver == "host":
            arguments = arena.handle, words.ctypes.data, words.ctypes.data, len(words)
            getattr(_host_library(), kernel)(*map(ctypes.c_uint64, arguments))
            return words
        import cupy

        words = cupy.asarray(words)
        arguments = arena.handle, words, words, len(words)
        gpu_module().get_function(kernel)((-(-len(words) // THREADS),), (THREADS,), arguments)
        return words.get()

    return launch
