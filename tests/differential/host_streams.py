"""Streams of the host driver whose work runs in an order that a seed chooses.

The work itself runs on the caller's thread. The driver's streams only hold latches, which stand for
the work that has not run, so the heap's fences pass exactly when they would on a device.
"""

import queue
import random
from collections import deque
from collections.abc import Callable

from gpuheap import _core

Work = Callable[[], object]
Point = tuple["Stream", int]  # A stream, and how many of its items come before the point.
SLOW = "slow"
Item = Work | Point | str


class Stream:
    def __init__(self, handle: int, lazy: bool) -> None:
        self.handle = handle
        self.lazy = lazy  # All its work is as slow as a slow kernel.
        self.waiting: deque[Item] = deque()
        self.done = 0
        self.latches: deque[tuple[int, _core.Fence]] = deque()
        self.keys: queue.SimpleQueue[None] = queue.SimpleQueue()

    def end(self) -> Point:
        return self, self.done + len(self.waiting)


class Streams:
    def __init__(self, driver: _core.Driver, rng: random.Random) -> None:
        self._driver = driver
        self._random = rng
        self._all: list[Stream] = []
        self._laziness = rng.choice([0, 0.3, 0.6])
        self._pace = rng.choice([0, 0.03, 0.15])

    def add(self, handle: int) -> Stream:
        self._all.append(Stream(handle, self._random.random() < self._laziness))
        return self._all[-1]

    def pass_time(self) -> None:
        """Run all the quick work that is ready, and now and then some slow work."""
        for stream in self._all:
            while stream.waiting:
                item = stream.waiting[0]
                if isinstance(item, tuple):
                    if item[0].done < item[1]:
                        break
                elif (item is SLOW or stream.lazy) and self._random.random() >= self._pace:
                    break
                self._run_next(stream)

    def run_until(self, point: Point) -> None:
        """Run the work before the point, and none that it does not wait for."""
        stream, position = point
        while stream.done < position:
            self._run_next(stream)

    def run_all(self) -> None:
        while busy := [stream for stream in self._all if stream.waiting]:
            self.run_until(self._random.choice(busy).end())

    def tell_driver(self) -> None:
        """Make the driver's streams as busy as these are. It must precede each call to the heap."""
        for stream in self._all:
            latches, passed = stream.latches, None
            if stream.waiting:
                _, end = stream.end()
                if not latches or latches[-1][0] < end:
                    self._driver.call(stream.handle, stream.keys.get, [])
                    fence = self._driver.fence(stream.handle)
                    assert fence is not None
                    latches.append((end, fence))
            while latches and latches[0][0] <= stream.done:
                _, passed = latches.popleft()
                stream.keys.put(None)
            if passed is not None:
                passed.wait()

    def _run_next(self, stream: Stream) -> None:
        item = stream.waiting.popleft()
        if isinstance(item, tuple):
            self.run_until(item)
        elif not isinstance(item, str):
            item()
        stream.done += 1
