"""What checking needs on a GPU: its kernel, and CUPTI to watch the libraries' calls."""

import contextlib
import functools
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpuheap import _adapters, _core
from gpuheap._adapters.import_hook import once_imported
from gpuheap.errors import Error

SOURCE = b"#include <gpuheap/detail/sweep.cuh>\n"
CUPTI_VARIABLE = "GPUHEAP_CUPTI"

_PROFILER = "torch.autograd.profiler"
_UNSEEN = (
    "reads after a free, stream races and the libraries' copies went unchecked, and no kernel is "
    "named. Red zones and poison were still tested."
)

gaps: list[str] = []
_lock = threading.RLock()
_watching = False


def prepare(device: int) -> tuple[int, int] | None:
    """Return the device's context and the kernel in it. It runs in the first allocation."""
    with _lock:
        try:
            from gpuheap._base import nvrtc

            kernel = nvrtc.load_kernel(device, SOURCE, "gpuheap_sweep")
        except Error as error:
            _note_gap(f"Nothing on GPU {device} was checked. {error}")
            return None
        _begin_watching()
        return kernel.context, kernel.function


def stop_watching() -> bool:
    """Return whether calls were being watched."""
    global _watching
    with _lock:
        was_watching, _watching = _watching, False
        if was_watching:
            _core.watch_cuda_calls(None)
        return was_watching


def _leave_cupti_to_parent() -> None:
    """CUPTI's locks, and ours, may have stayed with a thread that the fork did not copy."""
    global _lock, _watching
    _lock, _watching = threading.RLock(), False


@functools.cache
def _begin_watching() -> None:
    os.register_at_fork(after_in_child=_leave_cupti_to_parent)
    if problem := _try_watching():
        _note_gap(f"Launches could not be watched, so {_UNSEEN} {problem}")
    else:
        once_imported(_PROFILER, _give_way_to_profiler)


def _try_watching() -> Error | None:
    global _watching
    with _lock:
        try:
            _core.watch_cuda_calls(os.fsencode(next(_cupti_libraries())))
        except Error as error:
            return error
        _watching = True
        return None


def _cupti_libraries() -> Iterator[str]:
    """A CUPTI that a library has loaded comes first, since a process can use only one."""
    if chosen := os.environ.get(CUPTI_VARIABLE):
        yield chosen
    yield from re.findall(r"/.*/libcupti\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.M)
    toolkits = filter(None, [*map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")), "/usr/local/cuda"])
    folders = [Path(entry, "nvidia", part) for entry in sys.path for part in ("cu13", "cuda_cupti")]
    folders += [Path(toolkit, part) for toolkit in toolkits for part in ("", "extras/CUPTI")]
    for major in range((_core.cuda_version() or 0) // 1000, 11, -1):
        for folder in folders:
            yield from map(str, folder.glob(f"lib*/libcupti.so.{major}"))
    raise Error(
        "CUPTI was not found. Install it with: pip install 'nvidia-cuda-cupti==13.*', or for a "
        f"CUDA 12 driver: pip install nvidia-cuda-cupti-cu12. Or name it in {CUPTI_VARIABLE}."
    )


def _give_way_to_profiler() -> None:
    """CUPTI takes one subscriber, and PyTorch's profiler would show no kernels beside ours."""
    profiler: Any = sys.modules[_PROFILER]
    prepare_profiler, disable_profiler = profiler._prepare_profiler, profiler._disable_profiler
    gave_way = False

    def prepare(*arguments: object, **options: object) -> object:
        nonlocal gave_way
        os.environ.setdefault("TEARDOWN_CUPTI", "1")  # Or the profiler keeps it afterwards.
        if stop_watching():
            gave_way = True
            _note_gap(f"While PyTorch's profiler ran, {_UNSEEN}")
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
        if not (problem := _try_watching()):
            return
        time.sleep(0.01)
    _note_gap(f"After PyTorch's profiler had run, {_UNSEEN} {problem}")


def _note_gap(text: str) -> None:
    if text not in gaps:
        gaps.append(text)
        _adapters.warn_at_exit(text)
