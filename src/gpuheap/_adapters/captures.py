"""Tells the heap of a graph capture before it begins, and of graphs that are built node by node.

To hand memory from one stream or library to another, the heap fences the whole device, and CUDA
answers that by invalidating every open capture. CUDA cannot be asked whether one is open, so each
call through which a library begins one is wrapped. PyTorch tells its bridge by itself.
"""

import contextlib
import ctypes
import functools
import gc
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from gpuheap import _adapters, _core
from gpuheap._adapters.import_hook import once_imported
from gpuheap._base import drivers
from gpuheap.errors import Error

_PER_THREAD_STREAM = 2  # The only default stream that can be captured.

# These begin captures in native code, where only the shim sees them.
_CAPTURE_NATIVELY = "jax", "onnxruntime", "tensorflow", "tensorrt", "warp"

# The calls of cuda-bindings that can give a graph's node an address.
_SETS_A_NODE = re.compile(
    r"cu(da)?Graph(Add|Exec)?(Kernel|Memcpy|Memset|BatchMemOp)?Node(SetParams)?(1D|_v\d)?"
)

Locate = Callable[..., tuple[int | None, Any]]
"""From a call's arguments to the stream's device, or None for the current one, and its handle."""

_postponed: deque[Callable[[], bool]] = deque()
os.register_at_fork(after_in_child=_postponed.clear)


@contextlib.contextmanager
def announced(driver: _core.Driver, stream: int) -> Iterator[None]:
    """Wrap the call that begins a capture. From then on the heap follows the capture itself."""
    declared = _core.declare_capture(driver)
    try:
        yield
        # If the capture cannot be followed it has failed, which is for the library to report.
        with contextlib.suppress(Error):
            driver.follow_capture(stream)
    finally:
        declared.drop_graph()


def outside_captures(attempt: Callable[[], bool]) -> None:
    """Call `attempt` now, and while it returns False, again after each capture."""
    if not attempt():
        _postponed.append(attempt)


def run_postponed() -> None:
    for _ in range(len(_postponed)):
        with contextlib.suppress(IndexError, Error):  # Another thread may have taken the last.
            outside_captures(_postponed.popleft())


@functools.cache
def hook_libraries() -> None:
    for module in _CAPTURE_NATIVELY:
        once_imported(module, _expect_native_captures)
    for module, hook in _HOOKS.items():
        once_imported(module, functools.partial(_hook_or_warn, module, hook))


@functools.cache
def hook_pytorch() -> None:
    """Hook a PyTorch that has no bridge, since other libraries in the process may use the heap."""

    def locate(*_arguments: Any, **_options: Any) -> tuple[int, int]:
        stream = sys.modules["torch"].cuda.current_stream()
        return stream.device_index, stream.cuda_stream

    def hook(torch: Any) -> None:
        _wrap(torch.cuda.CUDAGraph, "capture_begin", locate)
        _wrap_end(torch.cuda.CUDAGraph, "capture_end")

    _hook_or_warn("torch", hook)


def _expect_native_captures() -> None:
    if not drivers.behind_shim():
        _core.expect_undeclared_captures()


def _hook_cupy(cupy: Any) -> None:
    def locate(stream: Any, *_arguments: Any, **_options: Any) -> tuple[int | None, int]:
        return (stream.device_id if stream.device_id >= 0 else None), stream.ptr

    _wrap(cupy.cuda.stream._BaseStream, "begin_capture", locate)
    _wrap_end(cupy.cuda.stream._BaseStream, "end_capture")
    for runtime in cupy.cuda.runtime, sys.modules["cupy_backends.cuda.api.runtime"]:
        _wrap(runtime, "streamBeginCapture", _first_argument)
        _wrap_end(runtime, "streamEndCapture")


def _hook_cuda_core(core: Any) -> None:
    def locate(builder: Any, *_arguments: Any, **_options: Any) -> tuple[int, Any]:
        return builder.stream.device.device_id, builder.stream.handle

    graphs = getattr(core, "graph", core)
    _wrap(graphs.GraphBuilder, "begin_building", locate)
    _wrap_end(graphs.GraphBuilder, "end_building")
    for name, owner in vars(graphs).items():
        if name.endswith(("Node", "GraphDefinition")):
            for method in vars(owner).keys() & {"launch", "memcpy", "memset", "update"}:
                _wrap_node(owner, method)


def _hook_bindings(bindings: Any) -> None:
    for name in list(vars(bindings)):
        if name.startswith(("cuStreamBeginCapture", "cudaStreamBeginCapture")):
            _wrap(bindings, name, _first_argument)
        elif name in ("cuStreamEndCapture", "cudaStreamEndCapture"):
            _wrap_end(bindings, name)
        elif _SETS_A_NODE.fullmatch(name):
            _wrap_node(bindings, name)


_HOOKS: dict[str, Callable[[Any], None]] = {
    "cupy": _hook_cupy,
    "cuda.core": _hook_cuda_core,
    "cuda.bindings.driver": _hook_bindings,
    "cuda.bindings.runtime": _hook_bindings,
}


def _first_argument(*arguments: Any, **options: Any) -> tuple[None, Any]:
    return None, arguments[0] if arguments else options.get("stream", options.get("hStream"))


def _hook_or_warn(module: str, hook: Callable[[Any], None]) -> None:
    if not drivers.cuda_library_loads():
        return
    try:
        hook(sys.modules[module])
    except (AttributeError, KeyError) as error:
        _core.expect_undeclared_captures()
        _adapters.warn(
            f"gpuheap cannot see the graph captures of this release of {module} ({error}), so "
            "memory changes streams and libraries only when the device is full."
        )


def _wrap(owner: Any, name: str, locate: Locate) -> None:
    begin = getattr(owner, name)

    @functools.wraps(begin)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            # Wrong arguments and a missing GPU are for the library to report, in its own way.
            with contextlib.suppress(Error, AttributeError, RuntimeError, TypeError, ValueError):
                device, stream = locate(*arguments, **options)
                driver = (
                    _core.current_device("cuda")
                    if device is None
                    else _core.open_driver("cuda", device)
                )
                stack.enter_context(announced(driver, int(stream or 0) or _PER_THREAD_STREAM))
            return begin(*arguments, **options)

    _replace(owner, name, wrapper)


def _wrap_end(owner: Any, name: str) -> None:
    """Make the heap notice at once that a capture has ended.

    The heap follows a capture with a stream of the capture's context, and the program may destroy
    that context next.
    """
    end = getattr(owner, name)

    @functools.wraps(end)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        try:
            return end(*arguments, **options)
        finally:
            with contextlib.suppress(Error):
                _core.current_device("cuda").may_be_capturing()
            run_postponed()

    _replace(owner, name, wrapper)


def _wrap_node(owner: Any, name: str) -> None:
    """Keep the live blocks as a capture would, since the node may name any of them."""
    set_node = getattr(owner, name)

    @functools.wraps(set_node)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        with contextlib.suppress(Error):
            for device in _core.gpus_in_use():
                _core.open_driver("cuda", device).name_live_blocks()
        return set_node(*arguments, **options)

    _replace(owner, name, wrapper)


def _replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    try:
        setattr(owner, name, wrapper)
    except TypeError:
        # A compiled class refuses new attributes, but it looks its methods up in a dictionary like
        # any other class, and the collector can reach that dictionary.
        gc.get_referents(vars(owner))[0][name] = wrapper
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
