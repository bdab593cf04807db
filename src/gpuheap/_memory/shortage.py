"""The explanation in an out-of-memory error: who has each byte of the device, and what to try."""

import functools
import json
import os
from collections.abc import Iterator

from gpuheap import _core
from gpuheap._base import nvml, runlog, settings
from gpuheap._base.sizes import format_size, parse_size
from gpuheap._base.text import printable
from gpuheap._memory import survivors
from gpuheap._memory.holding_lines import listed
from gpuheap._memory.portraits import Portrait

_REST = "the rest of this process"
_OTHERS = "other processes"
_BOTH = f"{_REST} and {_OTHERS}, which cannot be told apart here"
_IDLE = "held by the heap, and free"
_POOLS = "held by libraries' own pools, and free"
_ARENAS = "held by arenas"
_WORTH_ADVICE = 0.05  # A share of the used memory that is smaller than this gets no advice.
_FEWEST_RISES = 3
_SMALLEST_PAGE = 2 << 20


def explain(headline: str, facts: bytes) -> str:
    """For an error of this process. The facts are those of cpp/heap/shortage.cpp."""
    shortage = _Shortage(facts.decode(errors="surrogateescape"), in_this_process=True)
    text = "\n".join([headline, *shortage.lines()]).encode(errors="backslashreplace").decode()
    runlog.keep_shortage(text)
    return text


def explanation_of(saved: str) -> str:
    """For the summary. A call that could not run Python has left its headline and its facts."""
    headline, _, facts = saved.partition("\0")
    try:
        shortage = _Shortage(facts, in_this_process=False)
    except json.JSONDecodeError:  # The text is whole already, or the disk was full.
        return headline
    return "\n".join([headline, *shortage.asker_lines(), *shortage.lines()])


class _Shortage:
    def __init__(self, facts: str, *, in_this_process: bool) -> None:
        fields = json.loads(facts)
        heap = self._heap = Portrait.of(fields["heap"])
        self._asked: int = fields["nbytes"]
        self._asker: int = fields["asker"]
        self._free = max(min(fields["free_bytes"], heap.total_bytes - heap.held_bytes), 0)
        self._spilled = dict(zip(_core.LIBRARIES, fields["live_on_host"], strict=True))
        self._spill_size: int = fields["spill_size"]
        self._spill_advice: str = fields["spill_advice"]
        self._shares = _shares_of_heap(heap, self._spilled)
        self._shares |= _shares_outside(heap, self._free, in_this_process)
        # What the heap would have to hold, if it could use every idle byte and spill all it may.
        idle_on_host = heap.spilled_bytes - sum(self._spilled.values())
        spill_room: int = fields["spill_room"] + idle_on_host
        needed = heap.held_bytes - self._shares[_IDLE] + self._asked - spill_room
        self._over_limit = needed - heap.limit_bytes if self._is_limited else 0
        self._over_device = needed - heap.held_bytes - self._free + fields["left_for_driver"]
        # A limit that surely helps counts on no idle byte, since those may be the ends of pages.
        new_pages = self._asked + -self._asked % _SMALLEST_PAGE - fields["spill_room"]
        new_pages += _SMALLEST_PAGE * bool(heap.live_bytes % _SMALLEST_PAGE)
        self._fitting = heap.held_bytes + min(new_pages, self._free)
        self._over_own_limit: int = fields["over_own_limit"]
        self._shortfall = max(self._over_limit, self._over_device, self._over_own_limit)
        growing = list(survivors.climbs(heap.holders, _FEWEST_RISES))
        self._growing = heap.holders.by_line(climb[:3] for climb in growing)
        self._survivors = heap.holders.by_line(survivors.survivors(heap.holders, growing))

    @property
    def _is_limited(self) -> bool:
        return self._heap.limit_bytes < self._heap.total_bytes

    def asker_lines(self) -> Iterator[str]:
        if site := self._heap.holders.stacks[self._asker].site:
            yield f"The request came from {printable(site.place)}."

    def lines(self) -> Iterator[str]:
        heap = self._heap
        yield f"The device's {format_size(heap.total_bytes)}:"
        yield from (f"  {format_size(n):>10}  {what}" for what, n in self._shares.items() if n > 0)
        yield f"  {format_size(self._free):>10}  free"
        if away := min(heap.paused_bytes, heap.live_bytes):
            yield f"Of what is live, {format_size(away)} is off the device."
        if spilled := sum(self._spilled.values()):
            yield f"Another {format_size(spilled)} is live, and spilled to the host."
        lines = heap.holders.lines_now()
        if any(line.place for line in lines):
            yield from ("Largest holders:", listed(lines))
        if self._survivors:
            yield from ("Survived from earlier steps:", listed(self._survivors))
        if caveat := heap.holders.caveat():
            yield caveat
        if self._shortfall > 0:
            yield f"The shortfall is {format_size(self._shortfall)}."
        yield from self._advice()
        if self._spill_advice and not settings.observing():
            yield self._spill_advice

    def _advice(self) -> Iterator[str]:
        heap = self._heap
        if self._asked > heap.total_bytes + self._spill_size:
            yield "No freeing can make room for this request. Check its shape and its type."
            return
        if self._asked <= heap.limit_bytes + self._spill_size:
            yield from [*self._advice_on_holders()] or self._advice_without_a_culprit()
        if self._over_own_limit > 0:
            yield "The library has a limit of its own, such as a memory fraction. Raise that."
        elif self._over_limit > 0 >= self._over_device:
            limit = _at_least(self._fitting)
            yield f"The device has room: it would fit under a limit of {limit}."

    def _advice_on_holders(self) -> Iterator[str]:
        if self._matters(sum(line.nbytes for line in self._growing)):
            yield (
                f"What {printable(str(self._growing[0].place))} allocates keeps piling up, so a "
                "smaller batch would only put this error off. Find the list or cache that keeps it."
            )
            if self._heap.libraries["torch"]:
                yield "A kept tensor also keeps its graph. Keep `.item()` or `.detach().cpu()`."
        elif self._matters(survivors.to_be_replaced(self._heap.holders, self._asker)):
            yield "Drop what the earlier step no longer needs before the next one begins."
        # Memory outside the heap counts against no limit.
        if self._over_device > 0 or self._shortfall <= 0:
            if self._matters(self._shares.get(_OTHERS, 0)):
                yield "Stop the other processes, or try `gpuheap pause`. `nvidia-smi` lists them."
            if self._matters(self._shares.get(_REST, 0)):
                yield (
                    "The rest of this process is its CUDA context, its other heaps, and libraries "
                    "that allocate for themselves."
                )
            if self._matters(self._shares.get(_BOTH, 0)):
                yield "`nvidia-smi` shows whether other processes use the device."
        if self._matters(self._shares[_POOLS]) and not settings.observing():
            yield "The pools of graphs and MemPools keep their memory until those are deleted."
        if self._matters(self._shares[_ARENAS]):
            yield "`arena.trim()` gives back an arena's empty memory."

    def _advice_without_a_culprit(self) -> Iterator[str]:
        heap = self._heap
        room = min(self._free, heap.limit_bytes - heap.held_bytes)
        if self._shortfall > 0 or room >= self._asked:
            yield "Nothing piles up. Keep less live at one time, as with a smaller batch."
        elif heap.stitching:
            yield (
                "Enough is free, but it shares pages with live blocks, or a stream or a graph may "
                "still use it."
            )
        else:
            yield "Enough is free, but in pieces, which only a heap that stitches can join."

    def _matters(self, nbytes: int) -> bool:
        return nbytes > _WORTH_ADVICE * sum(self._shares.values())


def _at_least(nbytes: int) -> str:
    """Round up, since the user will type it."""
    shown = format_size(nbytes)
    twentieth = 1024 ** ((nbytes.bit_length() - 1) // 10) // 20
    return shown if parse_size(shown) >= nbytes else format_size(nbytes + twentieth)


def _shares_of_heap(heap: Portrait, spilled: dict[str, int]) -> dict[str, int]:
    live = {name: nbytes - spilled[name] for name, nbytes in heap.libraries.items()}
    largest_first = sorted(live.items(), key=lambda each: -each[1])
    shares = {f"live, {name}": nbytes for name, nbytes in largest_first}
    on_device = max(heap.live_bytes - heap.paused_bytes - sum(spilled.values()), 0)
    idle = heap.held_bytes - on_device - heap.arena_bytes - heap.idle_pool_bytes
    return shares | {_ARENAS: heap.arena_bytes, _POOLS: heap.idle_pool_bytes, _IDLE: max(idle, 0)}


def _shares_outside(heap: Portrait, free: int, in_this_process: bool) -> dict[str, int]:
    used = heap.total_bytes - free
    outside = used - heap.held_bytes
    if heap.driver != "cuda":
        return {_REST: outside}
    used_by = _ours_and_others(heap.bus_id, used) if in_this_process else None
    if used_by is None:
        return {_BOTH: outside}
    # The others may have grown since `free` was read, which must not hide this process's share.
    ours, others = used_by
    others = min(others, max(outside - max(ours - heap.held_bytes, 0), 0))
    return {_REST: outside - others, _OTHERS: others}


@functools.lru_cache(maxsize=1)
def _ours_and_others(bus_id: str, _used_by_all: int) -> tuple[int, int] | None:
    """Errors in a row ask only once, as long as the use of the device stays the same."""
    used = nvml.use_by_process(bus_id, {os.getpid()})
    if used is None:
        return None
    ours = used[os.getpid()]
    return ours, sum(used.values()) - ours
