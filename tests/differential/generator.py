"""Writes a program from a seed: it proposes random calls, and keeps those that the model allows."""

import contextlib
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from differential.model import Array, Model, RefusedError, UnorderedError, require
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
    Step,
)
from support import KiB, MiB

Item = TypeVar("Item")
Weights = dict[Callable[[], object], float]

MOVES = 30
MOST_LIVE_ARRAYS = 7
MOST_SLOW_KERNELS = 5  # They bound a program's time on a GPU.
TINY, SMALL, LARGE = (8, 4 * KiB), (4 * KiB, MiB), (MiB, 7 * MiB)


def write_program(seed: int) -> list[Step]:
    return _Writer(seed).write()


class _Writer:
    """Each program has habits of its own, since a fault may need the absence of something."""

    def __init__(self, seed: int) -> None:
        rng = self._random = random.Random(seed)
        self._model = Model()
        self._steps: list[Step] = []
        self._numbers = itertools.count(1)
        self._libraries = self._pick([[TORCH], [CUPY], [TORCH, CUPY], [TORCH, CUPY]])
        others = rng.sample(TORCH_STREAMS + CUPY_STREAMS, rng.randint(1, 3))
        self._streams = [DEFAULT_STREAM, *others]
        self._allocating = rng.sample(self._streams, rng.randint(1, len(self._streams)))
        self._threads = self._pick([1, 1, 1, THREADS])
        self._thread = 0
        self._slow_kernels_left = MOST_SLOW_KERNELS
        # Few sizes make blocks fit again, and several large ones make the heap stitch.
        ranges = self._pick([[TINY], [SMALL], [TINY, SMALL, LARGE], [LARGE] * 2, [LARGE] * 4])
        self._sizes = [self._size_in(*bounds) for bounds in ranges]

    def write(self) -> list[Step]:
        usual: Weights = {self._new_array: 6, self._use: 3, self._use_and_free: 4, self._free: 1}
        optional: Weights = {
            self._send_pinned: 1.5,
            self._receive_pinned: 0.5,
            self._record_event: 0.5,
            self._wait_event: 0.7,
            self._synchronize_device: 0.4,
            self._empty_cache: 0.7,
            self._create_stream: 1,
            self._destroy_stream: 1,
            self._capture: 2,
        }
        weights = usual | {move: w * self._pick([0, 1, 2]) for move, w in optional.items()}
        for move in self._random.choices(list(weights), list(weights.values()), k=MOVES):
            self._thread = self._pick(range(self._threads))
            with contextlib.suppress(RefusedError):
                move()
            if self._model.captures or self._model.graphs:
                with contextlib.suppress(RefusedError):
                    self._tend_graphs()
        self._finish()
        return self._steps

    def _finish(self) -> None:
        model = self._model
        for graph in list(model.captures.values()):
            self._do("end_capture", graph.name)
        self._do("synchronize_device")
        for name in model.graphs:
            with contextlib.suppress(RefusedError):
                self._do("replay", name, DEFAULT_STREAM)
        for array in model.live.values():
            if array.value is not None:
                self._do("expect", DEFAULT_STREAM, array.name, array.value)

    def _do(self, call: str, *arguments: Any) -> None:
        """Add the step, after just the waits that it needs."""
        while True:
            try:
                getattr(self._model, call)(*arguments)
                break
            except UnorderedError as race:
                event = self._name("event")
                self._do("record_event", event, race.earlier)
                self._do("wait_event", race.stream, event)
        self._steps.append(Step(self._thread, call, arguments))

    def _new_array(self, stream: str | None = None) -> Array:
        if len(self._model.live) >= MOST_LIVE_ARRAYS:
            self._free()
        stream = stream or self._pick(self._allocating)
        array = self._allocate(self._pick(self._libraries), stream)
        self._write(array, stream if self._chance(0.85) else self._pick(self._streams))
        return array

    def _use(self) -> tuple[Array, str]:
        array, stream = self._any_array(), self._pick(self._streams)
        self._maybe_slow(stream)
        if array.value is None or stream in self._model.captures or self._chance(0.4):
            self._write(array, stream)
        else:
            self._do("expect", stream, array.name, array.value)
        if self._chance(0.3):
            self._do("record_stream", array.name, stream)
        return array, stream

    def _use_and_free(self) -> None:
        array, stream = self._use()
        self._do("free", array.name, stream if self._chance(0.3) else DEFAULT_STREAM)

    def _free(self) -> None:
        self._do("free", self._any_array().name, self._pick(self._streams))

    def _send_pinned(self) -> None:
        stream, batch = self._pick(self._streams), self._allocate(PINNED, HOST)
        self._do("fill", TORCH, HOST, batch.name, self._new_value())
        self._maybe_slow(stream)
        self._do("expect", stream, batch.name, batch.value)
        if self._chance(0.7):
            self._do("free", batch.name, DEFAULT_STREAM)

    def _receive_pinned(self) -> None:
        stream, source = self._pick(self._streams), self._any_array()
        saved = self._allocate(PINNED, HOST, min(source.nbytes, 2 * MiB))
        self._maybe_slow(stream)
        self._do("copy", TORCH, stream, saved.name, source.name)
        self._do("free", self._pick([source, saved]).name, DEFAULT_STREAM)

    def _record_event(self) -> None:
        self._do("record_event", self._name("event"), self._pick(self._streams))

    def _wait_event(self) -> None:
        event = self._pick(list(self._model.events))
        self._do("wait_event", HOST if self._chance(0.5) else self._pick(self._streams), event)

    def _synchronize_device(self) -> None:
        self._do("synchronize_device")

    def _empty_cache(self) -> None:
        self._do("empty_cache", self._pick(self._libraries))

    def _create_stream(self) -> None:
        require(len(self._streams) < 6)
        stream = self._name("short")
        self._do("create_stream", stream)
        self._streams.append(stream)
        if self._chance(0.6):
            self._allocating.append(stream)
            self._new_array(stream)

    def _destroy_stream(self) -> None:
        stream = self._pick([name for name in self._streams if name.startswith("short")])
        self._do("destroy_stream", stream)
        self._streams.remove(stream)
        if stream in self._allocating:
            self._allocating.remove(stream)

    def _capture(self) -> None:
        require(len(self._model.captures) < 2 and len(self._model.graphs) < 3)
        stream, array = self._pick(self._streams[1:]), self._any_array()
        require(array.library != PINNED)
        library = TORCH if stream in TORCH_STREAMS else CUPY
        self._do("begin_capture", self._name("graph"), library, stream)
        self._write(array, stream)  # PyTorch warns of an empty graph.

    def _tend_graphs(self) -> None:
        model, draw = self._model, self._random.random()
        if model.captures and draw < 0.65:
            graph = self._pick(list(model.captures.values()))
            if draw < 0.3:
                self._do("end_capture", graph.name)
            elif draw < 0.45:
                self._write(self._any_array(), graph.stream)
            else:
                temporary = self._new_array(graph.stream)
                if self._chance(0.6):
                    self._do("free", temporary.name, graph.stream)
        elif draw > 0.95:
            self._do("drop_graph", self._pick(list(model.graphs)))
        elif draw > 0.7:
            name, stream = self._pick(list(model.graphs)), self._pick(self._streams)
            self._maybe_slow(stream)
            self._do("replay", name, stream)

    def _allocate(self, library: str, stream: str, nbytes: int = 0) -> Array:
        name, nbytes = self._name("array"), nbytes or self._pick(self._sizes)
        # Pinning is slow on a GPU.
        self._do(
            "allocate", name, library, stream, min(nbytes, 2 * MiB) if stream == HOST else nbytes
        )
        return self._model.live[name]

    def _write(self, target: Array, stream: str) -> None:
        library = self._pick(self._libraries)
        if self._chance(0.3):
            source = self._any_array()
            if source is not target and source.nbytes >= target.nbytes and source.value:
                pinned = PINNED in (source.library, target.library)
                with contextlib.suppress(RefusedError):
                    self._do("copy", TORCH if pinned else library, stream, target.name, source.name)
                    return
        if target.library == PINNED:
            library, stream = TORCH, HOST
        self._do("fill", library, stream, target.name, self._new_value())

    def _maybe_slow(self, stream: str) -> None:
        if self._slow_kernels_left and stream not in self._model.captures and self._chance(0.45):
            self._do("slow_kernel", stream)
            self._slow_kernels_left -= 1

    def _size_in(self, least: int, most: int) -> int:
        nbytes = self._random.randint(least, most)
        unit = least if least == MiB and self._chance(0.5) else WORD_BYTES
        return nbytes // unit * unit

    def _any_array(self) -> Array:
        return self._pick(list(self._model.live.values()))

    def _new_value(self) -> int:
        return self._random.getrandbits(30) + 1

    def _name(self, kind: str) -> str:
        return f"{kind}{next(self._numbers)}"

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def _pick(self, items: Sequence[Item]) -> Item:
        require(items)
        return items[int(self._random.random() * len(items))]
