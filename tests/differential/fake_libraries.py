"""Just enough of PyTorch and CuPy, on NumPy, to try the GPU runner's logic without a GPU.

Work runs at once unless its stream captures. The log shows which stream each call went to.
"""

import contextlib
import itertools
import threading
import weakref
from types import SimpleNamespace
from typing import Any

import numpy


class Device:
    def __init__(self) -> None:
        self.log: list[tuple[str, int]] = []
        self.captures: dict[int, list[Any]] = {}
        self.arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.handles = itertools.count(2)
        self.current = threading.local()

    def stream_of(self, library: str) -> int:
        return getattr(self.current, library, 0)

    @contextlib.contextmanager
    def using(self, library: str, handle: int) -> Any:
        before = self.stream_of(library)
        setattr(self.current, library, handle)
        yield
        setattr(self.current, library, before)

    def launch(self, call: str, stream: int, work: Any) -> None:
        self.log.append((call, stream))
        if stream in self.captures:
            self.captures[stream].append(work)
        else:
            work()

    def synchronize(self) -> None:
        if self.captures:
            raise RuntimeError("operation not permitted when stream is capturing")


def fake_libraries() -> tuple[Any, Any, Device]:
    device = Device()

    class Array:
        def __init__(self, words: Any, owner: object = None) -> None:
            self.words, self.owner = words, owner

        def __len__(self) -> int:
            return len(self.words)

        def __getitem__(self, part: slice) -> "Array":
            return Array(self.words[part], self)

        def __ne__(self, value: object) -> Any:
            return self.words != value

        def aminmax(self) -> tuple[int, int]:
            return self.words.min(), self.words.max()

        def data_ptr(self) -> int:
            return id(self)

        def record_stream(self, stream: Any) -> None:
            device.log.append(("record_stream", stream.cuda_stream))

        def write(self, library: str, call: str, source: Any) -> None:
            words = self.words  # As on a device, queued work keeps no array alive.
            device.launch(call, device.stream_of(library), lambda: numpy.copyto(words, source))

        def fill_(self, value: int) -> None:
            self.write("torch", "fill", value)

        def fill(self, value: int) -> None:
            self.write("cupy", "fill", value)

        def copy_(self, source: "Array", *, non_blocking: bool) -> None:
            self.write("torch", "copy", source.words)

    def allocate(library: str, words: int) -> Array:
        device.log.append(("allocate", device.stream_of(library)))
        array = Array(numpy.zeros(words, "int32"))
        device.arrays[id(array)] = array
        weakref.finalize(array, lambda: device.log.append(("free", device.stream_of(library))))
        return array

    class Graph:
        work: list[Any]

        def register_generator_state(self, generator: object) -> None:
            device.log.append(("register_generator_state", device.stream_of("torch")))

        def capture_begin(self, *, capture_error_mode: str) -> None:
            device.captures[device.stream_of("torch")] = []

        def capture_end(self) -> None:
            self.work = device.captures.pop(device.stream_of("torch"))

        def replay(self) -> None:
            self.launch(Stream(ptr=device.stream_of("torch")))

        def launch(self, stream: "Stream") -> None:
            device.launch("replay", stream.ptr, lambda: [work() for work in self.work])

    class Stream:
        null: "Stream"

        def __init__(self, ptr: int | None = None, *, non_blocking: bool = True) -> None:
            self.ptr = self.cuda_stream = next(device.handles) if ptr is None else ptr

        def __enter__(self) -> None:
            device.current.cupy = self.ptr

        def __exit__(self, *exception: object) -> None:
            device.current.cupy = 0

        def record(self, event: object) -> None:
            device.log.append(("record_event", self.ptr))

        def wait_event(self, event: object) -> None:
            device.log.append(("wait_event", self.ptr))

        def begin_capture(self) -> None:
            device.captures[self.ptr] = []

        def end_capture(self) -> Graph:
            graph = Graph()
            graph.work = device.captures.pop(self.ptr)
            return graph

    Stream.null = Stream(0)
    torch = SimpleNamespace(
        int32="int32",
        empty=lambda words, **options: allocate("torch", words),
        from_dlpack=lambda array: Array(array.words, array),
        stack=numpy.stack,
        cuda=SimpleNamespace(
            CUDAGraph=Graph,
            ExternalStream=Stream,
            Stream=Stream,
            default_generators=[object()],
            default_stream=lambda: Stream(0),
            empty_cache=device.synchronize,
            stream=lambda stream: device.using("torch", stream.cuda_stream),
            synchronize=device.synchronize,
            _sleep=lambda cycles: device.log.append(("slow_kernel", device.stream_of("torch"))),
        ),
    )
    cupy = SimpleNamespace(
        copyto=lambda target, source: target.write("cupy", "copy", source.words),
        empty=lambda words, dtype: allocate("cupy", words),
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=device.synchronize),
        ndarray=lambda words, dtype, memory: memory,
        cuda=SimpleNamespace(
            Event=lambda disable_timing: SimpleNamespace(
                synchronize=lambda: device.log.append(("wait_event", 0))
            ),
            ExternalStream=Stream,
            MemoryPointer=lambda memory, offset: memory,
            Stream=Stream,
            UnownedMemory=lambda ptr, size, owner, index: Array(device.arrays[ptr].words, owner),
        ),
    )
    return torch, cupy, device
