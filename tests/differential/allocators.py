"""Allocators that test the test: one as eager as the rules allow, and some that break a rule."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import gpuheap
from differential.host_memory import PAGE_BYTES
from gpuheap import _core


@dataclass(eq=False)
class Block:
    address: int
    size: int
    stream: int
    users: set[int] = field(default_factory=set)
    fences: list[_core.Fence | None] = field(default_factory=list)


class Eager:
    """Gives out the block that the stream freed last, if that is large enough."""

    def __init__(self, heap: gpuheap.Heap, library: str) -> None:
        self.driver: Any = _core.open_driver(heap.driver, heap.device)
        self.live: dict[int, Block] = {}
        self.freed: dict[int, list[Block]] = defaultdict(list)

    def __del__(self) -> None:
        for blocks in (self.live.values(), *self.freed.values()):
            for block in blocks:
                self.driver.free_segment(block.address, block.size)

    def pool(self, stream: int) -> list[Block]:
        return self.freed[stream]

    def allocate(self, nbytes: int, stream: int, lasting: bool) -> int:
        for block in reversed(self.pool(stream)):
            if block.size >= nbytes and all(fence and fence.passed() for fence in block.fences):
                self.pool(stream).remove(block)
                address, size = block.address, block.size
                break
        else:
            size = nbytes + -nbytes % PAGE_BYTES
            address = self.driver.allocate_segment(size)
        self.live[address] = Block(address, size, stream)
        return address

    def used_on(self, address: int, stream: int, lasting: bool) -> None:
        self.live[address].users.add(stream)

    def free(self, address: int) -> None:
        block = self.live.pop(address)
        block.fences = [self.driver.fence(user) for user in block.users - {block.stream}]
        self.pool(block.stream).append(block)

    def empty_cache(self) -> None:
        self.driver.fence_device().wait()
        self.release()

    def release(self) -> None:
        for blocks in self.freed.values():
            while blocks:
                block = blocks.pop()
                self.driver.free_segment(block.address, block.size)


class SharesBetweenStreams(Eager):
    def pool(self, stream: int) -> list[Block]:
        return self.freed[0]


class SharesBetweenLibraries(Eager):
    def __init__(self, heap: gpuheap.Heap, library: str) -> None:
        super().__init__(heap, library)
        self.freed = vars(heap).setdefault("freed", self.freed)

    def __del__(self) -> None:
        super().__del__()
        self.freed.clear()

    def empty_cache(self) -> None:
        """It keeps all, so that sharing is its only fault."""


class IgnoresRecordStream(Eager):
    def used_on(self, address: int, stream: int, lasting: bool) -> None:
        pass


class EmptiesWithoutWaiting(Eager):
    def empty_cache(self) -> None:
        self.release()


class ForgetsGraphs(Eager):
    """Gives freed memory back as soon as the whole device is idle."""

    def allocate(self, nbytes: int, stream: int, lasting: bool) -> int:
        if not self.driver.may_be_capturing() and self.driver.fence_device().passed():
            self.release()
        return super().allocate(nbytes, stream, lasting)


class FencesDuringCaptures(Eager):
    def allocate(self, nbytes: int, stream: int, lasting: bool) -> int:
        self.driver.fence_device()
        return super().allocate(nbytes, stream, lasting)
