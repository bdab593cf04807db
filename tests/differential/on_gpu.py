"""Runs a program on PyTorch and CuPy, whichever allocator the process has given them.

No call here allocates device memory that the model does not know of, or waits for the device.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from differential.programs import (
    CUPY,
    CUPY_STREAMS,
    DEFAULT_STREAM,
    HOST,
    PINNED,
    THREADS,
    TORCH,
    TORCH_STREAMS,
    WORD_BYTES,
    Failure,
    Step,
    Threads,
    failure_of,
)

SLOW_CYCLES = 4_000_000  # About 2 ms.
RESULT_ALIGNMENT_WORDS = 128


class _Shared(NamedTuple):
    """One stream or array, as each library sees it."""

    torch: Any
    cupy: Any


def plain_runner() -> "GpuRunner":
    import cupy
    import torch

    return GpuRunner(torch, cupy)


def heap_runner() -> "GpuRunner":
    import gpuheap

    runner = plain_runner()
    if missing := {TORCH, CUPY} - gpuheap.heap().stats().libraries.keys():
        raise RuntimeError(f"gpuheap does not serve {' and '.join(missing)} in this process.")
    return runner


class GpuRunner:
    def __init__(self, torch: Any, cupy: Any) -> None:
        self._torch, self._cupy = torch, cupy
        self._threads = Threads()
        self._results = torch.empty(0, dtype=torch.int32, device="cuda")
        # They are made once, because PyTorch hands out the same 32 streams again and again.
        self._streams = {
            DEFAULT_STREAM: _Shared(torch.cuda.default_stream(), cupy.cuda.Stream.null)
        }
        for name in TORCH_STREAMS:
            stream = torch.cuda.Stream()
            # `Stream.from_external`, which is to replace it, may destroy the stream that it wraps.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._streams[name] = _Shared(stream, cupy.cuda.ExternalStream(stream.cuda_stream))
        for name in CUPY_STREAMS:
            self.create_stream(name)
        self._stream_of_generator = torch.cuda.Stream()
        self._arrays: dict[str, _Shared] = {}
        self._events: dict[str, Any] = {}
        self._graphs: dict[str, Any] = {}
        self._captures: dict[str, tuple[str, str]] = {}  # Each graph's library and stream.
        self._expected: list[tuple[str, Any, int]] = []
        self._results_used = 0
        if failure := self.run(0, _warm_up()):
            raise RuntimeError(f"The warm-up failed: {failure.detail}")

    def run(self, seed: int, steps: list[Step]) -> Failure | None:
        long_lived = dict(self._streams)
        self._start_afresh(steps)
        try:
            for step in steps:
                self._threads.run(step.thread, getattr(self, step.call), step.arguments)
            failure = self._compare()
        except Exception as error:
            return failure_of(error, step)
        for leftovers in (self._expected, self._graphs, self._arrays, self._events):
            leftovers.clear()
        self._streams = long_lived
        return failure

    def _start_afresh(self, steps: list[Step]) -> None:
        """Idle memory of earlier programs would spare the allocator its hard choices."""
        torch = self._torch
        sizes = {s.arguments[0]: s.arguments[3] for s in steps if s.call == "allocate"}
        arrays = [step.arguments[1] for step in steps if step.call == "expect"]
        needed = sum(sizes[array] // WORD_BYTES + RESULT_ALIGNMENT_WORDS for array in arrays)
        if needed > len(self._results):
            self._results = torch.empty(2 * needed, dtype=torch.int32, device="cuda")
        self._results[:needed].fill_(0)
        self._results_used = 0
        torch.cuda.synchronize()
        self.empty_cache(TORCH)
        self.empty_cache(CUPY)

    def _compare(self) -> Failure | None:
        self.synchronize_device()
        if not self._expected:
            return None
        # A comparison of each word would need large temporaries.
        stack = self._torch.stack
        extremes = stack([end for _, seen, _ in self._expected for end in seen.aminmax()]).tolist()
        for index, (call, seen, value) in enumerate(self._expected):
            if extremes[2 * index : 2 * index + 2] != [value, value]:
                wrong = int((seen != value).sum())
                return Failure("wrong data", f"{call}: {wrong} of {len(seen)} words")
        return None

    @contextlib.contextmanager
    def _on(self, stream: str) -> Iterator[None]:
        both = self._streams[DEFAULT_STREAM if stream == HOST else stream]
        with self._torch.cuda.stream(both.torch), both.cupy:
            yield

    def allocate(self, array: str, library: str, stream: str, nbytes: int) -> None:
        torch, cupy, words = self._torch, self._cupy, nbytes // WORD_BYTES
        if library == PINNED:
            new = _Shared(torch.empty(words, dtype=torch.int32, pin_memory=True), None)
        elif library == TORCH:
            with self._on(stream):
                tensor = torch.empty(words, dtype=torch.int32, device="cuda")
            memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), nbytes, tensor, 0)
            new = _Shared(tensor, cupy.ndarray(words, "int32", cupy.cuda.MemoryPointer(memory, 0)))
        else:
            with self._on(stream):
                ndarray = cupy.empty(words, "int32")
            # Both libraries are on the default stream here, so DLPack adds no wait.
            new = _Shared(torch.from_dlpack(ndarray), ndarray)
        self._arrays[array] = new

    def free(self, array: str, stream: str) -> None:
        with self._on(stream):
            del self._arrays[array]

    def record_stream(self, array: str, stream: str) -> None:
        self._arrays[array].torch.record_stream(self._streams[stream].torch)

    def empty_cache(self, library: str) -> None:
        if library == TORCH:
            self._torch.cuda.empty_cache()
        else:
            self._cupy.get_default_memory_pool().free_all_blocks()

    def fill(self, library: str, stream: str, array: str, value: int) -> None:
        with self._on(stream):
            if library == TORCH:
                self._arrays[array].torch.fill_(value)
            else:
                self._arrays[array].cupy.fill(value)

    def copy(self, library: str, stream: str, target: str, source: str) -> None:
        to, origin = self._arrays[target], self._arrays[source]
        with self._on(stream):
            if library == TORCH:
                to.torch.copy_(origin.torch[: len(to.torch)], non_blocking=True)
            else:
                self._cupy.copyto(to.cupy, origin.cupy[: len(to.cupy)])

    def expect(self, stream: str, array: str, value: int) -> None:
        source, begin = self._arrays[array].torch, self._results_used
        seen = self._results[begin : begin + len(source)]
        self._results_used += len(source) + -len(source) % RESULT_ALIGNMENT_WORDS
        with self._on(stream):
            seen.copy_(source, non_blocking=True)
        self._expected.append((f"expect({stream}, {array}, {value})", seen, value))

    def slow_kernel(self, stream: str) -> None:
        with self._on(stream):
            self._torch.cuda._sleep(SLOW_CYCLES)

    def create_stream(self, stream: str) -> None:
        made = self._cupy.cuda.Stream(non_blocking=True)
        self._streams[stream] = _Shared(self._torch.cuda.ExternalStream(made.ptr), made)

    def destroy_stream(self, stream: str) -> None:
        del self._streams[stream]

    def record_event(self, event: str, stream: str) -> None:
        self._events[event] = self._cupy.cuda.Event(disable_timing=True)
        self._streams[stream].cupy.record(self._events[event])

    def wait_event(self, stream: str, event: str) -> None:
        if stream == HOST:
            self._events[event].synchronize()
        else:
            self._streams[stream].cupy.wait_event(self._events[event])

    def synchronize_device(self) -> None:
        self._torch.cuda.synchronize()

    def begin_capture(self, graph: str, library: str, stream: str) -> None:
        """Both captures are relaxed, which permits the program's other calls meanwhile."""
        self._captures[graph] = library, stream
        if library == CUPY:
            self._streams[stream].cupy.begin_capture()
            return
        cuda = self._torch.cuda
        self._graphs[graph] = new = cuda.CUDAGraph()
        # Otherwise `capture_begin` would allocate the generator's state on the program's stream.
        with cuda.stream(self._stream_of_generator):
            new.register_generator_state(cuda.default_generators[0])
        with self._on(stream):
            new.capture_begin(capture_error_mode="relaxed")

    def end_capture(self, graph: str) -> None:
        library, stream = self._captures[graph]
        with self._on(stream):
            if library == TORCH:
                self._graphs[graph].capture_end()
            else:
                self._graphs[graph] = self._streams[stream].cupy.end_capture()

    def replay(self, graph: str, stream: str) -> None:
        library, _ = self._captures[graph]
        with self._on(stream):
            if library == TORCH:
                self._graphs[graph].replay()
            else:
                self._graphs[graph].launch(self._streams[stream].cupy)

    def drop_graph(self, graph: str) -> None:
        del self._graphs[graph]


def _warm_up() -> list[Step]:
    """Loading a kernel waits for the device, and a thread's first call may break a capture."""
    calls: list[tuple[Any, ...]] = []
    for library, stream in ((TORCH, TORCH_STREAMS[0]), (CUPY, CUPY_STREAMS[0])):
        calls += [
            ("allocate", "first", library, stream, 4096),
            ("allocate", "second", library, stream, 4096),
            ("allocate", "batch", PINNED, HOST, 4096),
            ("slow_kernel", stream),
            ("fill", library, stream, "first", 1),
            ("copy", library, stream, "second", "first"),
            ("copy", TORCH, stream, "batch", "second"),
            ("expect", stream, "batch", 1),
            ("begin_capture", "graph", library, stream),
            ("fill", library, stream, "first", 2),
            ("end_capture", "graph"),
            ("replay", "graph", stream),
            ("expect", stream, "first", 2),
            ("synchronize_device",),
            ("drop_graph", "graph"),
        ]
    return [Step(thread, call[0], call[1:]) for thread in range(THREADS) for call in calls]
