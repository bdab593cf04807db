from types import SimpleNamespace

import pytest

import gpuheap
from gpuheap.trace import Event, replay

MIB = 1 << 20


def alloc(block, nbytes, stream=0):
    return Event("alloc", block, nbytes, stream, line=block + 2)


def free(block, nbytes):
    return Event("free", block, nbytes, 0, line=0)


class ScriptedHeap:
    """Hands out the addresses it is given, right or wrong."""

    def __init__(self, addresses):
        self.addresses = iter(addresses)
        self.streams_used = []
        self.validated_at = []

    def stream(self):
        return object()

    def alloc(self, nbytes, *, stream):
        self.streams_used.append(stream)
        return SimpleNamespace(ptr=next(self.addresses), free=lambda: None)

    def validate(self):
        self.validated_at.append(len(self.streams_used))


@pytest.fixture
def heap():
    with gpuheap.Heap(driver="host", limit="256MiB") as heap:
        yield heap


def test_replay_reaches_the_peak_and_leaves_nothing_live(heap):
    replay([alloc(0, 5 * MIB), alloc(1, 0), alloc(2, 7, 1), free(0, 5 * MIB), free(1, 0)], heap)
    assert heap.stats().peak_live_bytes == 5 * MIB + 7
    assert heap.stats().live_blocks == 0


def test_block_that_does_not_fit_is_named_by_its_line(heap):
    with pytest.raises(gpuheap.OutOfMemoryError, match="does not fit at line 3"):
        replay([alloc(0, 200 * MIB), alloc(1, 200 * MIB)], heap)
    assert heap.stats().live_blocks == 0


def test_each_block_is_allocated_on_its_own_stream():
    heap = ScriptedHeap(range(256, 4096, 256))
    replay([alloc(block, 8, stream) for block, stream in enumerate([0, 1, 2, 1])], heap)
    default, first, second, first_again = heap.streams_used
    assert default is None
    assert first is first_again
    assert len({default, first, second}) == 3


@pytest.mark.parametrize(("start", "end"), [(100, 200), (1, 101), (199, 300), (120, 130), (1, 300)])
def test_overlapping_blocks_are_caught(start, end):
    with pytest.raises(gpuheap.Error, match=r"line 3 .* overlaps the live block at 0x64\."):
        replay([alloc(0, 100), alloc(1, end - start)], ScriptedHeap([100, start]))


def test_blocks_may_touch_and_take_the_addresses_of_freed_ones():
    heap = ScriptedHeap([200, 100, 300, 200, 250])
    events = [alloc(0, 100), alloc(1, 100), alloc(2, 100), free(0, 100), alloc(3, 100), alloc(4, 0)]
    replay(events, heap)
    assert heap.validated_at == [5]


def test_validation_is_regular_but_its_cost_stays_linear():
    blocks = 50_000
    heap = ScriptedHeap(range(256, 2**40, 256))
    replay((alloc(block, 8) for block in range(blocks)), heap)
    assert heap.validated_at[0] < 2000
    assert heap.validated_at[-1] == blocks
    assert sum(heap.validated_at) < 3 * blocks
