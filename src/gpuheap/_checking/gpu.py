"""Python's part in checking a GPU: where NVIDIA's libraries are, and sharing CUPTI with PyTorch."""

import contextlib
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from gpuheap import _core

FOLDERS_VARIABLE = "GPUHEAP_CUDA_FOLDERS"
PROFILER = "torch.autograd.profiler"


def library_folders() -> str:
    """Return where NVRTC and CUPTI may be: in this Python's wheels, or else in a toolkit."""
    wheels = "cu13", "cuda_cupti", "cuda_nvrtc"
    roots = [Path(entry, "nvidia", wheel) for entry in sys.path for wheel in wheels]
    nvcc = shutil.which("nvcc")
    toolkits = [*map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")), "/usr/local/cuda", sys.prefix]
    for toolkit in filter(None, [*toolkits, nvcc and Path(nvcc).resolve().parent.parent]):
        roots += Path(toolkit), Path(toolkit, "extras/CUPTI")
    folders = (root.absolute() / name for root in roots for name in ("lib", "lib64"))
    return os.pathsep.join(filter(os.path.isdir, map(str, folders)))


def give_way_to_profiler() -> None:
    """CUPTI takes one subscriber, and PyTorch's profiler would show no kernels beside ours."""
    profiler: Any = sys.modules[PROFILER]
    prepare_profiler, disable_profiler = profiler._prepare_profiler, profiler._disable_profiler
    gave_way = False

    def prepare(*arguments: object, **options: object) -> object:
        nonlocal gave_way
        if _core.stop_watching():
            gave_way = True
            os.environ.setdefault("TEARDOWN_CUPTI", "1")  # Or the profiler keeps it afterwards.
            _core.note_unwatched("While PyTorch's profiler ran,", "")
        return prepare_profiler(*arguments, **options)

    def disable() -> object:
        nonlocal gave_way
        result = disable_profiler()
        if gave_way:
            gave_way = False
            _resume_after_profiler()
        return result

    profiler._prepare_profiler, profiler._disable_profiler = prepare, disable


def _resume_after_profiler() -> None:
    # The profiler lets go in the first call to CUDA after a thread of its own has asked it to.
    for _ in range(100):
        with contextlib.suppress(RuntimeError):
            sys.modules["torch"].cuda.current_stream().query()
        if not (problem := _core.try_watching()):
            return
        time.sleep(0.01)
    _core.note_unwatched("After PyTorch's profiler had run,", problem or "")
