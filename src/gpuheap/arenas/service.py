"""The host's requests to an arena. `gpuheap/device/service.cuh` defines their encoding."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpuheap import _core
from gpuheap.arenas.pages import divide_up

Words = NDArray[np.uint64]

BLOCK = np.dtype([("ptr", np.uint64), ("nbytes", np.uint64)])

# These three are in the order of `Request`, `Preparation` and `Damage` there.
_REQUESTS = ["resize", "prepare", "index group", "index shard", "read counters", "clear counters"]
_REQUESTS += ["census", "list", "inspect", "malloc", "measure", "free"]
_KEEP, _OFFER, _WITHHOLD = range(3)
_DAMAGES = [
    "",
    "its size class is unknown",
    "its count is not that of its live slots",
    "a slot that it lacks is live",
    "it has room, but is in no list",
    "its run has the wrong length",
]


class Counters(NamedTuple):
    failed_mallocs: int
    double_frees: int
    invalid_frees: int
    last_bad_free: int


class Census(NamedTuple):
    """Each array has one entry for each slab."""

    in_use: NDArray[np.int64]
    blocks: NDArray[np.int64]
    nbytes: NDArray[np.int64]


class Service:
    """Each call returns when its request is done. The caller must not make two at once."""

    def __init__(self, heap: _core.Heap, handle: int) -> None:
        self._handle = handle
        self._slabs = 0
        self._serve = _core.serve_on_host
        if heap.driver == "cuda":
            from gpuheap.arenas.service_kernel import ServiceKernel

            self._serve = ServiceKernel(heap).serve

    def lay_out(self, offered: list[slice], withheld: list[slice]) -> None:
        """Make some slabs empty and others unavailable, and index them all again."""
        slabs = max([self._slabs, *(part.stop for part in offered)])
        plan = np.full(slabs, _KEEP, np.uint64)
        for parts, preparation in (offered, _OFFER), (withheld, _WITHHOLD):
            for part in parts:
                plan[part] = preparation
        self._ask("resize", [slabs])
        self._slabs = slabs
        self._ask("prepare", plan)
        for request in "index group", "index shard":
            self._ask(request, [0], items=divide_up(slabs, _core.GROUP_SLABS))

    def counters(self) -> Counters:
        return Counters(*self._ask("read counters", [0] * 4, items=1).tolist())

    def clear_counters(self) -> None:
        self._ask("clear counters", [0])

    def census(self) -> Census:
        words = self._ask("census", np.zeros(self._slabs, np.uint64)).view(np.int64)
        return Census(words & 1, (words & 0xFFFF) >> 1, words >> 16)

    def blocks(self) -> NDArray[np.void]:
        counts = self.census().blocks
        ends = self._slabs + 2 * np.cumsum(counts)
        words = np.zeros(ends[-1], np.uint64)
        words[: self._slabs] = (ends - 2 * counts) << 16 | counts
        blocks = self._ask("list", words, items=self._slabs)[self._slabs :].view(BLOCK)
        # Another thread's kernel may have freed some since they were counted.
        return blocks.compress(blocks["ptr"] != 0)

    def first_damage(self) -> tuple[int, str] | None:
        """Return a slab whose record breaks an invariant, and what is wrong with it."""
        codes = self._ask("inspect", np.zeros(self._slabs, np.uint64))
        slab = int(np.argmax(codes != 0))
        return (slab, _DAMAGES[codes[slab]]) if codes[slab] else None

    def malloc(self, nbytes: int) -> int:
        return int(self._ask("malloc", [nbytes])[0])

    def measure(self, pointers: list[int]) -> list[int]:
        sizes: list[int] = self._ask("measure", pointers).tolist()
        return sizes

    def free(self, pointers: list[int]) -> None:
        self._ask("free", pointers)

    def _ask(self, request: str, arguments: ArrayLike, items: int | None = None) -> Words:
        words = np.asarray(arguments, np.uint64)
        if len(words):
            self._serve(self._handle, _REQUESTS.index(request), items or len(words), words)
        return words
