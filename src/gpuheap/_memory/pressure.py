"""What Python does when a heap is short of memory.

`import gpuheap` sets it up, since `malloc` reaches a heap through no other module.
"""

from __future__ import annotations

import gc
import sys
import time

from gpuheap import _core

TYPE_CHECKING = False  # Importing `typing` would take longer than importing gpuheap.
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

trimmers: list[Callable[[], None]] = []
"""Each function empties a pool outside the heap, into which the collector may have freed memory."""

listeners: list[Callable[[int, int], None]] = []
"""Each is called with the heap's key and the bytes that it wants."""

# A streak of refusals is over after a pause this many times as long as its last full collection.
_STREAK_OVER_COLLECTION = 20
# After this many fruitless collections at one place in the program, no more are run there.
_MOST_FRUITLESS = 8


class _Collector:
    """Runs Python's collector before a refusal, unless errors in a row leave it nothing to find.

    A full collection takes over 100 ms once PyTorch is imported. A census of reference counts takes
    a small part of that, and it changes when a cycle is dropped. So no collection is needed while
    the census, at one place in the program, stays what it was after a fruitless one.
    """

    def __init__(self) -> None:
        self.may_give_up = True  # Whether `_MOST_FRUITLESS` applies.
        self._streak_ends = 0.0
        # Both are keyed by the place in the program. They start again with each streak, and after
        # each collection that finds something.
        self._fruitless: dict[int, int] = {}
        self._clean_census: dict[int, int] = {}

    def collect(self) -> None:
        place = _place_in_program()
        if time.monotonic() > self._streak_ends:
            self._fruitless.clear()
            self._clean_census.clear()
        if place in self._fruitless:
            if self._is_clean(place):
                return
            gc.collect(1)  # The cycles of the errors themselves are young, and cheap to find.
            if self._has_given_up(place) or self._is_clean(place):
                return
        self._collect_all(place)

    def _has_given_up(self, place: int) -> bool:
        return self.may_give_up and self._fruitless.get(place, 0) >= _MOST_FRUITLESS

    def _is_clean(self, place: int) -> bool:
        clean = self._clean_census.get(place)
        return clean is not None and _core.take_census() == clean

    def _collect_all(self, place: int) -> None:
        began, collections = time.monotonic(), _full_collections()
        # The collector also returns zero when another collection is under way.
        fruitless = gc.collect() == 0 and _full_collections() > collections
        ended = time.monotonic()
        self._streak_ends = ended + _STREAK_OVER_COLLECTION * (ended - began)
        if not fruitless:
            self._fruitless = dict.fromkeys([*self._fruitless, place], 0)
            self._clean_census.clear()
            return
        self._fruitless[place] = self._fruitless.get(place, 0) + 1
        if self._has_given_up(place):
            self._clean_census.pop(place, None)
        else:
            self._clean_census[place] = _core.take_census()


def _place_in_program() -> int:
    place = 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        place = hash((place, id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return place


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


collector = _Collector()
collect_garbage = collector.collect


def _trim_pools(_key: int, _nbytes: int) -> None:
    for trimmer in trimmers:
        trimmer()


def _tell_listeners(key: int, nbytes: int) -> None:
    for listener in listeners:
        listener(key, nbytes)


def _explain(*facts: Any) -> str:
    from gpuheap._memory import shortage  # It is imported late, since most programs never need it.

    return shortage.explain(*facts)


# The heap calls these in reverse order, and stops once the request fits.
_core.add_pressure_callback(_tell_listeners)
_core.add_pressure_callback(_trim_pools)
_core.add_pressure_callback(lambda key, nbytes: collect_garbage())
_core.set_shortage_explainer(_explain)
