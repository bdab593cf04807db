import functools
import gc
import itertools
import random

import numpy
import pytest

import gpuheap
from gpuheap import InvalidArgumentError
from support import KiB, MiB
from support.data import noise
from support.processes import eventually


class Pinned:
    def __init__(self, driver):
        self.alloc = functools.partial(gpuheap.alloc_pinned, driver=driver)
        self.stats = functools.partial(gpuheap.pinned_stats, driver=driver)
        self.trim = functools.partial(gpuheap.trim_pinned, driver=driver)


@pytest.fixture
def pinned(device):
    """The driver's pinned heap, empty."""
    heap = Pinned(device.name)
    gc.collect()
    heap.trim()
    assert heap.stats().held_bytes == 0
    return heap


def test_forty_large_buffers_are_held_at_their_size(pinned):
    buffers = [pinned.alloc(129_500_000) for _ in range(40)]
    stats = pinned.stats()
    assert stats.live_bytes == 40 * 129_500_000
    assert stats.held_bytes <= 1.02 * stats.live_bytes
    buffers.clear()
    pinned.trim()
    assert pinned.stats().held_bytes == 0


def test_pinned_buffer_is_plain_writable_memory(pinned, heap):
    memory, buffer = pinned.alloc("3MiB"), heap.alloc(3 * MiB)
    values = numpy.frombuffer(memory, "uint8")
    assert (values.ctypes.data, len(memory), memory.ptr % 256) == (memory.ptr, 3 * MiB, 0)
    values[:] = noise(3 * MiB)
    buffer.upload(memory)
    assert buffer.download(pinned.alloc(3 * MiB)).nbytes == 3 * MiB
    assert bytes(buffer.download(pinned.alloc(3 * MiB))) == noise(3 * MiB).tobytes()


def test_pinned_source_is_read_when_the_stream_gets_there(device, pinned, heap):
    stream, memory = heap.stream(), pinned.alloc(KiB)
    buffer, latch = heap.alloc(KiB, stream), device.latch(stream)
    buffer.upload(memory)
    memoryview(memory)[:] = bytes([8]) * KiB
    latch.release()
    assert (buffer.download() == 8).all()


@pytest.mark.parametrize("on_default_stream", [False, True])
@pytest.mark.parametrize("nbytes", [4 * KiB, 4 * MiB])
@pytest.mark.parametrize("as_source", [lambda m: m, lambda m: numpy.frombuffer(m, "uint8")[256:]])
def test_dropped_source_is_not_reused_until_its_upload_ends(
    device, pinned, heap, nbytes, as_source, on_default_stream
):
    stream, memory = None if on_default_stream else heap.stream(), pinned.alloc(nbytes)
    address, source = memory.ptr, as_source(memory)
    memoryview(memory)[:] = bytes([1]) * nbytes
    buffer, latch = heap.alloc(len(source), stream), device.latch(stream)
    buffer.upload(source)
    del memory, source
    others = [pinned.alloc(nbytes) for _ in range(3)]
    for other in others:
        memoryview(other)[:] = bytes([2]) * nbytes
    latch.release()
    assert (buffer.download() == 1).all()
    assert address not in [other.ptr for other in others]
    assert pinned.alloc(nbytes).ptr == address


def test_block_is_kept_for_the_work_of_a_stream(device, pinned, heap):
    stream, memory = heap.stream(), pinned.alloc(4 * MiB)
    address, latch = memory.ptr, device.latch(stream)
    memory.keep_for(stream)
    memory.free()
    successor = pinned.alloc(4 * MiB)
    assert successor.ptr != address
    latch.release()
    stream.synchronize()
    assert pinned.alloc(4 * MiB).ptr == address


def test_source_of_a_captured_upload_lives_as_long_as_the_graph(device, pinned, heap):
    stream, memory = heap.stream(), pinned.alloc(4 * MiB)
    buffer = heap.alloc(4 * MiB, stream)
    device.begin_capture(stream)
    buffer.upload(memory)
    destroy_graph = device.end_capture(stream)
    memory.free()
    pinned.trim()
    assert pinned.stats().held_bytes == 4 * MiB
    destroy_graph()
    eventually(lambda: pinned.trim() or pinned.stats().held_bytes == 0)


def test_warm_allocations_pin_nothing(pinned):
    def turn():
        return [pinned.alloc(nbytes) for nbytes in (100, 4 * KiB, MiB, 5 * MiB, 100)]

    turn()
    calls = pinned.stats().mapping_calls
    for _ in range(10):
        turn()
    assert pinned.stats().mapping_calls == calls


def test_growing_sizes_leave_no_trail_of_idle_segments(pinned):
    for size in range(10, 60, 10):
        pinned.alloc(size * MiB)
    assert pinned.stats().held_bytes == 50 * MiB


def test_growing_sizes_do_not_pile_up_while_the_device_is_busy(device, pinned, heap):
    device.latch(heap.stream())
    for size in range(2, 66, 2):
        pinned.alloc(size * MiB).free()
    assert pinned.stats().held_bytes < 2 * 64 * MiB


def test_blocks_are_aligned_for_direct_reads(pinned):
    blocks = [pinned.alloc(size) for size in (3_000_100, 8, 4096, 700, 65536, 513, MiB + 1)]
    assert [block.ptr % (512 if len(block) < 4096 else 4096) for block in blocks] == [0] * 7


def test_blocks_of_any_size_never_overlap_and_merge_again(pinned):
    choose, live = random.Random(3), []
    for _ in range(2000):
        if len(live) > choose.randrange(40):
            live.pop(choose.randrange(len(live)))
        else:
            live.append(pinned.alloc(int(2 ** choose.uniform(0, 22))))
        spans = sorted((memory.ptr, memory.ptr + memory.nbytes) for memory in live)
        assert all(end <= begin for (_, end), (begin, _) in itertools.pairwise(spans))
        assert pinned.stats().live_bytes == sum(memory.nbytes for memory in live)
    live.clear()
    pinned.trim()
    assert pinned.stats().held_bytes == 0


def test_array_keeps_a_freed_block(pinned):
    with pinned.alloc(KiB) as memory:
        values = numpy.frombuffer(memory, "uint8")
    assert (memory.freed, pinned.stats().live_bytes) == (True, KiB)
    for use in (lambda: memory.ptr, lambda: memoryview(memory), lambda: memory.keep_for(None)):
        with pytest.raises(InvalidArgumentError, match="was freed"):
            use()
    memory.free()
    del values
    assert pinned.stats().live_bytes == 0


def test_stream_function_may_free_a_block_in_use(device, pinned, heap):
    memory = pinned.alloc(KiB)
    heap.alloc(KiB).upload(memory)
    device.call(None, memory.free)
    device.synchronize()
    assert pinned.stats().live_bytes == 0
    eventually(lambda: pinned.trim() or pinned.stats().held_bytes == 0)


def test_odd_sizes(pinned):
    assert bytes(pinned.alloc(0)) == b""
    with pytest.raises(InvalidArgumentError, match="negative"):
        pinned.alloc(-1)
    with pytest.raises(gpuheap.OutOfMemoryError, match=r"asked for 1\.0 PiB on a host with"):
        pinned.alloc(2**50)
    with pytest.raises(InvalidArgumentError, match="Unknown driver"):
        gpuheap.alloc_pinned(1, driver="metal")
    assert pinned.stats().held_bytes == 0
