"""Random programs on the host driver, against a model that knows only the live blocks.

Where a block lands depends on how far the streams have come, so no rule has a precondition: each
picks by index from whatever exists, and the same seed always draws the same program.
"""

import ctypes
import itertools
import threading
from collections import Counter
from concurrent.futures import wait
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import gpuheap
from support import KiB, MiB
from support.devices import PATIENCE, HostDevice, in_thread
from support.processes import eventually

PAGE = 2 * MiB
LARGEST_TINY = 4 * KiB
LARGEST_SLAB = 128 * KiB

picks = st.integers(0, 59)
# Round sizes come back whole to the next request. The others split and merge what is free.
sizes = st.one_of(
    st.sampled_from([256, LARGEST_TINY, LARGEST_TINY + 1, MiB, MiB + 1, PAGE, 2 * PAGE, 3 * PAGE]),
    st.integers(1, LARGEST_TINY),
    st.integers(LARGEST_TINY, MiB),
    st.builds(lambda whole, less: whole * MiB - less, st.integers(2, 14), st.integers(0, MiB)),
)
alignments = st.sampled_from([256, 256, 256, 1, 1024, 64 * KiB, PAGE])


def pick(items, index):
    return items[index % len(items)]


def whole_pages(nbytes):
    return -(-nbytes // PAGE) * PAGE


@dataclass
class Content:
    """What queued work knows of a block. It outlives the buffer, and does not keep it alive."""

    ptr: int
    nbytes: int
    mark: int
    written: threading.Event = field(default_factory=threading.Event)

    def samples(self):
        """Both ends, and round addresses, which are the same bytes in every view of a page."""
        stride = 256 if self.nbytes <= LARGEST_TINY else 512 * KiB
        end = self.ptr + self.nbytes
        addresses = [self.ptr, end - 1, *range(self.ptr + -self.ptr % stride, end, stride)]
        return map(ctypes.c_uint8.from_address, addresses)

    def write(self):
        for byte in self.samples():
            byte.value = self.mark
        self.written.set()

    def check(self):
        assert self.written.wait(PATIENCE)
        assert {byte.value for byte in self.samples()} == {self.mark}

    def pages(self):
        """The pages that it may keep from being reused. A tiny block keeps its whole slab."""
        margin = LARGEST_SLAB if self.nbytes <= LARGEST_TINY else 0
        return range((self.ptr - margin) // PAGE, (self.ptr + self.nbytes - 1 + margin) // PAGE + 1)


@dataclass
class Block:
    buffer: gpuheap.Buffer
    stream: object
    content: Content


class HeapMachine(RuleBasedStateMachine):
    def __init__(self, stitch, seen):
        super().__init__()
        self.stitch = stitch
        self.seen = seen
        self.device = HostDevice()
        self.streams = [None]
        self.latches = []
        self.blocks = []
        self.allocations = 0
        self.peak_live_bytes = 0
        self.largest_segment = 0

    @initialize(limit=st.sampled_from([12 * MiB, 24 * MiB, 48 * MiB]))
    def create_heap(self, limit):
        self.heap = self.device.heap(limit=limit, stitch=self.stitch)
        self.create_stream(owned=True)
        self.create_stream(owned=False)

    def teardown(self):
        self.release_all_latches()
        eventually(self.device.driver.fence_device().passed)
        while len(self.streams) > 1:
            self.drop_stream(0)
        self.device.finish()

    @rule(owned=st.booleans())
    def create_stream(self, owned):
        self.streams.append(self.heap.stream() if owned else self.device.driver.create_stream())

    @rule(which=picks)
    def drop_stream(self, which):
        if len(self.streams) > 1:
            stream = self.streams.pop(1 + which % (len(self.streams) - 1))
            if isinstance(stream, int):
                self.device.driver.destroy_stream(stream)

    @rule(on=picks)
    def latch_stream(self, on):
        self.latches.append(self.device.latch(pick(self.streams, on)))

    @rule(which=picks)
    def release_latch(self, which):
        if self.latches:
            self.latches.pop(which % len(self.latches)).release()

    @rule(requests=st.lists(st.tuples(sizes, alignments), min_size=1, max_size=4), on=picks)
    def allocate(self, requests, on):
        for nbytes, align in requests:
            self.allocate_one(nbytes, align, pick(self.streams, on))

    @rule(which=picks, on=picks)
    def read_on_another_stream(self, which, on):
        if self.blocks:
            block, stream = pick(self.blocks, which), pick(self.streams, on)
            block.buffer.used_on(stream)
            self.device.call(stream, block.content.check)

    @rule(which=st.lists(picks, min_size=1, max_size=3))
    def free(self, which):
        for index in which[: len(self.blocks)]:
            block = self.blocks.pop(index % len(self.blocks))
            if block.stream in self.streams:
                self.device.call(block.stream, block.content.check)
            block.buffer.free()

    @rule(which=picks, reader=picks, on=picks)
    def replace_a_block_that_stalled_work_reads(self, which, reader, on):
        """The four steps that put stream order to the test, which chance seldom lines up."""
        if self.blocks:
            block = pick(self.blocks, which)
            self.latch_stream(reader)
            if pick(self.streams, reader) != block.stream:
                self.read_on_another_stream(which, reader)
            self.free([which])
            self.allocate_one(block.content.nbytes, 256, pick(self.streams, on))

    @rule(stride=st.sampled_from([1, 2]), on=picks)
    def replace_many_blocks_by_one(self, stride, on):
        """Its room is in pieces, so it must be merged, stitched, or given back and taken anew."""
        live_before = self.live_bytes()
        for index in reversed(range(0, len(self.blocks), stride)):
            self.free([index])
        self.allocate_one(max(1, live_before - self.live_bytes()), 256, pick(self.streams, on))

    @rule()
    def trim(self):
        self.call_that_may_wait(self.heap.trim)
        if not self.latches:
            assert self.heap.stats().held_bytes <= self.most_pinned_bytes()

    @invariant()
    def statistics_are_exact(self):
        stats = self.heap.stats()
        assert (stats.live_bytes, stats.live_blocks) == (self.live_bytes(), len(self.blocks))
        assert (stats.peak_live_bytes, stats.allocations) == (
            self.peak_live_bytes,
            self.allocations,
        )
        assert stats.live_bytes <= stats.held_bytes <= stats.peak_held_bytes <= self.heap.limit

    @invariant()
    def live_blocks_do_not_overlap(self):
        spans = sorted((block.buffer.ptr, block.buffer.nbytes) for block in self.blocks)
        for (ptr, nbytes), (next_ptr, _) in itertools.pairwise(spans):
            assert ptr + nbytes <= next_ptr

    @invariant()
    def live_blocks_keep_their_content(self):
        for block in self.blocks:
            if block.content.written.is_set():
                block.content.check()

    @invariant()
    def heap_is_valid(self):
        self.heap.validate()

    def allocate_one(self, nbytes, align, stream):
        # A plain segment is padded for its alignment. Pages need no padding.
        growth = whole_pages(nbytes if self.stitch else nbytes + align)
        may_wait = self.heap.stats().held_bytes + growth > self.heap.limit
        must_fit = self.most_pinned_bytes() + growth <= self.heap.limit
        stitched_before = self.heap.stats().stitched_allocations

        def request():
            return self.heap.alloc(nbytes, stream=stream, align=align)

        try:
            buffer = self.call_that_may_wait(request) if may_wait else request()
        except gpuheap.OutOfMemoryError:
            assert may_wait, "it was refused though there was room to grow"
            assert not must_fit, "it was refused though the live blocks left room"
            self.seen["refusals"] += 1
            return
        self.seen["tight fits"] += may_wait and must_fit
        self.seen["stitches"] += self.heap.stats().stitched_allocations > stitched_before
        assert self.live_bytes() + nbytes <= self.heap.limit
        assert (buffer.nbytes, buffer.ptr % align) == (nbytes, 0)

        self.allocations += 1
        content = Content(buffer.ptr, nbytes, mark=1 + self.allocations % 255)
        self.device.call(stream, content.write)
        self.blocks.append(Block(buffer, stream, content))
        self.peak_live_bytes = max(self.peak_live_bytes, self.live_bytes())
        self.largest_segment = max(self.largest_segment, growth)

    def call_that_may_wait(self, function):
        """The call starts with the latches shut, so that it has its chance to skip a wait."""
        if not self.latches:
            return function()
        call = in_thread(function)
        if wait([call], timeout=0.005).not_done:
            self.seen["waits"] += 1
            self.release_all_latches()
        return call.result(PATIENCE)

    def release_all_latches(self):
        while self.latches:
            self.release_latch(0)

    def live_bytes(self):
        return sum(block.content.nbytes for block in self.blocks)

    def most_pinned_bytes(self):
        """The most that the heap may have to hold for the live blocks once the streams are done."""
        if not self.stitch:
            return len(self.blocks) * self.largest_segment
        return PAGE * len({page for block in self.blocks for page in block.content.pages()})


@pytest.mark.parametrize("stitch", [True, False])
def test_heap_agrees_with_a_simple_model(stitch):
    seen = Counter()
    run_state_machine_as_test(
        lambda: HeapMachine(stitch, seen),
        settings=settings(
            max_examples=70,
            stateful_step_count=60,
            derandomize=True,
            deadline=None,
            # Shrinking a failure that involves threads takes longer than a test may.
            phases=[Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=[HealthCheck.too_slow],
        ),
    )
    # The run proves little unless it got to the hard cases.
    assert min(seen["refusals"], seen["tight fits"], seen["waits"]) > 0
    assert (seen["stitches"] > 0) == stitch
