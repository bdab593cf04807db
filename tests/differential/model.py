"""The rules of PyTorch's and CuPy's own allocators, and what a program can be certain of.

- A freed block may go at once to any later allocation of the same library on the same stream, once
  the streams that `record_stream` named have passed the free. A pinned block may go to any later
  pinned one, once the streams that copied it have.
- It goes nowhere else, except through `empty_cache`. That gives it up even if a graph names it, and
  waits for the device first. But a cache may have nothing to give up, so no program counts on it.

The model chooses no addresses. It takes every overlap that these rules allow for real, and refuses
a call whose result would depend on one, or on timing. A refused call changes nothing.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from differential.programs import (
    CUPY,
    DEFAULT_STREAM,
    HOST,
    LONG_LIVED_STREAMS,
    PINNED,
    TORCH,
    TORCH_STREAMS,
)

# A point in the device's work: for each stream, how many of its launches come before it.
Clock = dict[str, int]


class RefusedError(Exception):
    """The libraries forbid the call, or leave its result open."""


class UnorderedError(RefusedError):
    """The call would be certain if `stream` had waited for the work that `earlier` has."""

    def __init__(self, stream: str, earlier: str) -> None:
        self.stream, self.earlier = stream, earlier


def require(holds: object) -> None:
    if not holds:
        raise RefusedError


def join(clock: Clock, other: Clock) -> None:
    for stream, launches in other.items():
        if clock.get(stream, 0) < launches:
            clock[stream] = launches


@dataclass(eq=False, slots=True)
class Array:
    name: str
    library: str
    stream: str
    nbytes: int
    pool: str  # Where its block goes at the free: the stream, or a graph of PyTorch's.
    value: int | None = None  # None while it is not certain.
    written: Clock = field(default_factory=dict)
    used: Clock = field(default_factory=dict)
    recorded: set[str] = field(default_factory=set)
    awaited: Clock = field(default_factory=dict)  # What the library waits for before a reuse.
    older: list["Array"] = field(default_factory=list)  # Those whose memory it may have got.
    newer: list["Array"] = field(default_factory=list)  # Those that may have got its memory.
    given_up: bool = False


# The target, and the array or the number that it gets.
Write = tuple[Array, Array | int]


@dataclass(eq=False, slots=True)
class Graph:
    name: str
    library: str
    stream: str
    writes: list[Write] = field(default_factory=list)


class Model:
    """A `Machine` that only reasons."""

    def __init__(self) -> None:
        self.live: dict[str, Array] = {}
        self.graphs: dict[str, Graph] = {}
        self.captures: dict[str, Graph] = {}  # The open ones, by their streams.
        self.events: dict[str, Clock] = {}
        # The clock of the host is the work that it has waited for.
        self._clocks: dict[str, Clock] = {name: {} for name in (HOST, *LONG_LIVED_STREAMS)}
        self._freed: dict[tuple[str, str], list[Array]] = defaultdict(list)
        self._destroyed: list[str] = []
        # The libraries know a stream by its handle, and a new stream may get a destroyed one's.
        self._forebears: dict[str, list[str]] = {}

    def allocate(self, array: str, library: str, stream: str, nbytes: int) -> None:
        require(stream in self._clocks and (library == PINNED) == (stream == HOST))
        graph = self.captures.get(stream)
        pool = graph.name if graph and graph.library == library == TORCH else stream
        new = self.live[array] = Array(array, library, stream, nbytes, pool)
        for source in (pool, *self._forebears.get(pool, ())):
            new.older += self._freed[library, source]
        for old in new.older:
            old.newer.append(new)

    def free(self, array: str, stream: str) -> None:
        require(stream in self._clocks)
        old = self.live[array]
        # PyTorch records an event on each of these streams, and a capture would swallow that.
        # During its own capture it puts that off, to a time when CuPy may be capturing its streams.
        for user in old.recorded:
            if old.library == TORCH and self._torch_captures():
                require(user == DEFAULT_STREAM or user in TORCH_STREAMS)
            else:
                require(user not in self.captures)
        for user in old.recorded:
            join(old.awaited, self._clocks[user])
        self._freed[old.library, old.pool].append(self.live.pop(array))

    def record_stream(self, array: str, stream: str) -> None:
        # PyTorch forgets a stream that is named during its capture, and needs it until the free.
        require(stream in LONG_LIVED_STREAMS and not self._torch_captures())
        require(stream not in self.captures)
        tensor = self.live[array]
        require(tensor.library != PINNED)
        if tensor.library == TORCH and stream != tensor.stream:  # It ignores any other such call.
            tensor.recorded.add(stream)

    def empty_cache(self, library: str) -> None:
        require(not self.captures)
        for (owner, _), arrays in self._freed.items():
            if owner == library:
                for array in arrays:
                    array.given_up = True

    def fill(self, library: str, stream: str, array: str, value: int) -> None:
        target = self.live[array]
        require((target.library == PINNED) == (stream == HOST))
        self._launch(stream, [(target, value)])

    def copy(self, library: str, stream: str, target: str, source: str) -> None:
        to, origin = self.live[target], self.live[source]
        require(to is not origin and to.nbytes <= origin.nbytes and stream != HOST)
        pinned = [array for array in (to, origin) if array.library == PINNED]
        if pinned:
            require(len(pinned) == 1 and library == TORCH and self._may_copy_pinned(stream))
        self._launch(stream, [(to, origin)])
        for array in pinned:
            array.recorded.add(stream)

    def expect(self, stream: str, array: str, value: int) -> None:
        source = self.live[array]
        require(self._runs(stream) and source.value == value)
        require(source.library != PINNED or self._may_copy_pinned(stream))
        self._require_after(stream, source.written, {})
        source.used[stream] = self._tick(stream)
        if source.library == PINNED:
            source.recorded.add(stream)

    def slow_kernel(self, stream: str) -> None:
        require(self._runs(stream))

    def create_stream(self, stream: str) -> None:
        self._clocks[stream] = {}
        self._forebears[stream] = list(self._destroyed)

    def destroy_stream(self, stream: str) -> None:
        require(self._runs(stream) and stream not in LONG_LIVED_STREAMS)
        del self._clocks[stream]
        self._destroyed.append(stream)

    def record_event(self, event: str, stream: str) -> None:
        require(self._runs(stream))
        self.events[event] = dict(self._clocks[stream])

    def wait_event(self, stream: str, event: str) -> None:
        require(stream == HOST or self._runs(stream))
        join(self._clocks[stream], self.events[event])

    def synchronize_device(self) -> None:
        require(not self.captures)
        everything = self._clocks[HOST]
        for clock in self._clocks.values():
            join(everything, clock)
        everything.update(dict.fromkeys(self._destroyed, 1 << 62))

    def begin_capture(self, graph: str, library: str, stream: str) -> None:
        require(self._runs(stream) and stream != DEFAULT_STREAM)
        require(library == (TORCH if stream in TORCH_STREAMS else CUPY))
        require(library == CUPY or not self._torch_captures())
        self.captures[stream] = Graph(graph, library, stream)

    def end_capture(self, graph: str) -> None:
        (stream,) = (stream for stream, open_ in self.captures.items() if open_.name == graph)
        self.graphs[graph] = self.captures.pop(stream)

    def replay(self, graph: str, stream: str) -> None:
        require(self._runs(stream) and not self._torch_captures())
        self._launch(stream, self.graphs[graph].writes)

    def drop_graph(self, graph: str) -> None:
        require(not self.captures)
        del self.graphs[graph]

    def _runs(self, stream: str) -> bool:
        return stream != HOST and stream in self._clocks and stream not in self.captures

    def _torch_captures(self) -> bool:
        return any(graph.library == TORCH for graph in self.captures.values())

    def _may_copy_pinned(self, stream: str) -> bool:
        return stream in LONG_LIVED_STREAMS and stream not in self.captures

    def _tick(self, stream: str) -> int:
        clock = self._clocks[stream]
        clock[stream] = clock.get(stream, 0) + 1
        return clock[stream]

    def _launch(self, stream: str, writes: list[Write]) -> None:
        require(stream in self._clocks)
        if stream in self.captures:
            self.captures[stream].writes += writes
            return
        values = self._values_after(writes)
        for target, source in writes:
            if isinstance(source, Array):
                self._require_after(stream, source.written, {})
            self._require_after(stream, target.used, {})
            for old in target.older:
                self._require_after(stream, old.used, old.awaited)
            for new in target.newer:  # Only a replay writes to a freed array.
                self._require_after(stream, new.used, {})
        now = self._tick(stream)
        for target, source in writes:
            target.written = {stream: now}
            target.used[stream] = now
            if isinstance(source, Array):
                source.used[stream] = now
        for array, value in values.items():
            array.value = value

    @staticmethod
    def _values_after(writes: list[Write]) -> dict[Array, int | None]:
        values: dict[Array, int | None] = {}
        for target, source in writes:
            value: int | None
            if isinstance(source, Array):
                value = values.get(source, source.value)
                require(value is not None and not source.given_up)
            else:
                value = source
            require(not target.given_up)
            values.update(dict.fromkeys(target.older + target.newer))
            values[target] = value
        return values

    def _require_after(self, stream: str, work: Clock, awaited: Clock) -> None:
        own, host = self._clocks[stream], self._clocks[HOST]
        for other, launches in work.items():
            if (
                own.get(other, 0) < launches
                and host.get(other, 0) < launches
                and awaited.get(other, 0) < launches
            ):
                raise UnorderedError(stream, other)
