"""Freed memory is reused only when no queued work can still touch it."""

import gc
import threading

import numpy
import pytest

import gpuheap
from support import KiB, MiB
from support.devices import PATIENCE, in_thread
from support.processes import eventually

PER_THREAD = 2

every_size = pytest.mark.parametrize("size", [512, 100 * KiB, 8 * MiB])


@every_size
def test_own_stream_reuses_a_block_at_once(device, heap, size):
    stream = heap.stream()
    device.latch(stream)
    with heap.alloc(size, stream=stream) as first:
        ptr = first.ptr
    assert heap.alloc(size, stream=stream).ptr == ptr


@every_size
@pytest.mark.parametrize("named_by", ["object", "handle"])
def test_other_stream_does_not_get_a_block_with_queued_work(device, heap, size, named_by):
    a, b = heap.stream(), heap.stream()
    if named_by == "handle":
        a = device.driver.create_stream()
    latch = device.latch(a)
    with heap.alloc(size, stream=a) as old:
        device.fill(old, 1, a)
    new = heap.alloc(size, stream=b)
    device.fill(new, 2, b)
    device.synchronize(b)
    latch.release()
    device.synchronize(a)
    assert device.holds(new, 2)


@pytest.mark.parametrize("size", [MiB, 64 * MiB])
def test_other_stream_gets_the_block_once_the_work_is_done(device, heap, size):
    a, b = heap.stream(), heap.stream()
    with heap.alloc(size, stream=a) as first, heap.alloc(size, stream=a):
        device.fill(first, 1, a)
    device.synchronize(a)
    with heap.alloc(size, stream=b), heap.alloc(size, stream=b):
        assert heap.stats().held_bytes == 2 * size


@every_size
def test_block_is_not_reused_while_another_stream_reads_it(device, heap, size):
    a, b = heap.stream(), heap.stream()
    seen, old = heap.alloc(size, stream=b), heap.alloc(size, stream=a)
    device.fill(old, 1, a)
    device.synchronize(a)
    latch = device.latch(b)
    old.used_on(b)
    device.copy(seen.ptr, old.ptr, size, b)
    old.free()
    new = heap.alloc(size, stream=a)
    device.fill(new, 2, a)
    device.synchronize(a)
    latch.release()
    device.synchronize(b)
    assert device.holds(seen, 1)


def test_used_on_waits_only_for_the_work_before_the_free(device):
    heap = device.heap(limit=8 * MiB)
    other = heap.stream()
    with heap.alloc(8 * MiB) as block:
        block.used_on(other)
    device.latch(other)
    assert heap.alloc(8 * MiB).ptr


def test_per_thread_streams_count_as_two(device, heap):
    freed, may_end = threading.Event(), threading.Event()

    def first_thread():
        latch = device.latch(PER_THREAD)
        with heap.alloc(8 * MiB, stream=PER_THREAD) as old:
            device.fill(old, 1, PER_THREAD)
        freed.set()
        may_end.wait(PATIENCE)
        latch.release()
        device.synchronize(PER_THREAD)

    first = in_thread(first_thread)
    assert freed.wait(PATIENCE)
    new = heap.alloc(8 * MiB, stream=PER_THREAD)
    device.fill(new, 2, PER_THREAD)
    device.synchronize(PER_THREAD)
    may_end.set()
    first.result()
    assert device.holds(new, 2)


def test_trim_waits_for_work_on_a_freed_stitched_block(device, heap):
    stream = heap.stream()
    blocks = [heap.alloc(4 * MiB, stream=stream) for _ in range(4)]
    del blocks[::2]
    latch = device.latch(stream)
    with heap.alloc(8 * MiB, stream=stream) as stitched:
        device.fill(stitched, 1, stream)
    assert heap.stats().stitched_allocations == 1

    trimming = in_thread(heap.trim)
    with pytest.raises(TimeoutError):
        trimming.result(0.1)
    assert heap.stats().held_bytes == 16 * MiB
    latch.release()
    trimming.result(PATIENCE)
    stream.synchronize()
    assert heap.stats().held_bytes == 8 * MiB


@pytest.mark.whole_gpu  # Beside other processes, its 39,000 mappings can outlast the latch.
def test_view_is_not_evicted_under_queued_work(device, heap):
    busy, idle = heap.stream(), heap.stream()
    blocks = [heap.alloc(2 * MiB, stream=busy) for _ in range(4)]
    del blocks[::2]
    latch = device.latch(busy)
    with heap.alloc(4 * MiB, stream=busy) as stitched:
        device.fill(stitched, 1, busy)

    # Blocks of every even size from 280 holes need more views than the cache keeps.
    survivors = [heap.alloc(2 * MiB, stream=idle) for _ in range(560)][1::2]
    before = heap.stats().mapping_calls
    for pages in range(2, 281):
        heap.alloc(pages * 2 * MiB, stream=idle).free()
    evicted = heap.stats().mapping_calls - before - sum(range(2, 281))
    assert survivors
    assert evicted > 0
    latch.release()
    busy.synchronize()


@pytest.mark.parametrize("stitch", [True, False])
def test_at_the_limit_an_allocation_waits_for_another_stream(device, stitch):
    heap = device.heap(limit=16 * MiB, stitch=stitch)
    a, b = heap.stream(), heap.stream()
    latch = device.latch(a)
    with heap.alloc(16 * MiB, stream=a) as old:
        device.fill(old, 1, a)
    waiting = in_thread(lambda: heap.alloc(16 * MiB, stream=b))
    with pytest.raises(TimeoutError):
        waiting.result(0.1)
    assert heap.stats().live_bytes == 0  # The wait holds neither the heap's lock nor the GIL.
    latch.release()
    new = waiting.result(PATIENCE)
    device.fill(new, 2, b)
    device.synchronize(a, b)
    assert device.holds(new, 2)


@pytest.mark.parametrize("named_by", ["object", "handle"])
def test_memory_of_a_destroyed_stream_waits_for_its_work_and_comes_back(device, named_by):
    heap = device.heap(limit=16 * MiB)
    stream = heap.stream() if named_by == "object" else device.driver.create_stream()
    old = heap.alloc(8 * MiB, stream=getattr(stream, "handle", stream))
    latch = device.latch(stream)
    device.fill(old, 1, stream)
    if named_by == "handle":
        device.driver.destroy_stream(stream)
    del stream
    old_ptr = old.ptr
    old.free()

    successor = heap.stream()  # CUDA gives it the same handle.
    new = heap.alloc(8 * MiB, stream=successor)
    assert new.ptr != old_ptr
    latch.release()
    assert heap.alloc(8 * MiB, stream=successor).ptr == old_ptr


def test_short_lived_streams_share_their_memory(device):
    heap = device.heap(limit=8 * MiB)
    for value in range(100):
        stream = device.driver.create_stream()
        with heap.alloc(4 * MiB, stream=stream) as large, heap.alloc(100, stream=stream):
            device.fill(large, value, stream)
        device.driver.destroy_stream(stream)
    heap.trim()
    assert heap.stats().held_bytes == 0


def test_stream_function_may_free_but_not_allocate(heap):
    stream, other = heap.stream(), heap.stream()
    block = heap.alloc(4 * MiB, stream=stream)
    block.used_on(other)
    stream.call(block.free)
    stream.call(lambda: heap.alloc(1))
    with pytest.raises(gpuheap.Error, match="inside a function that a stream runs"):
        stream.synchronize()
    heap.trim()
    assert heap.stats().held_bytes == 0


def test_stream_function_may_drop_the_last_reference_to_a_heap(device):
    owner = gpuheap.Heap(driver=device.name)
    stream = owner.stream()
    last = [owner.alloc(MiB, stream=stream), stream, owner]
    latch, dropped = device.latch(stream), threading.Event()
    stream.call(last.clear)
    stream.call(dropped.set)
    del owner, stream
    latch.release()
    assert dropped.wait(PATIENCE)


def test_dropping_a_busy_heap_does_not_wait_and_frees_it_later(host):
    gc.collect()
    before = host.driver.free_bytes()
    owner = gpuheap.Heap(driver="host")
    stream = owner.stream()
    latch = host.latch(stream)
    host.fill(owner.alloc(64 * MiB, stream=stream), 1, stream)
    del owner
    assert host.driver.free_bytes() == before - 64 * MiB
    latch.release()
    eventually(lambda: host.driver.free_bytes() == before)


def test_close_waits_for_work_on_live_blocks(device, heap):
    stream = heap.stream()
    block = heap.alloc(8 * MiB, stream=stream)
    latch = device.latch(stream)
    device.fill(block, 1, stream)
    closing = in_thread(heap.close)
    with pytest.raises(TimeoutError):
        closing.result(0.1)
    latch.release()
    closing.result(PATIENCE)
    stream.synchronize()


def test_one_busy_block_does_not_keep_idle_memory_from_other_streams(device, heap):
    busy, other = heap.stream(), heap.stream()
    heap.alloc(500 * MiB, stream=busy).free()
    heap.alloc(4 * MiB, stream=other).free()
    device.latch(busy)
    heap.alloc(2 * MiB, stream=busy).free()
    with heap.alloc(400 * MiB, stream=other):
        assert heap.stats().held_bytes == 500 * MiB


def test_trim_does_not_wait_for_a_dropped_stream_without_memory(device, heap):
    stream = heap.stream()
    device.latch(stream)
    del stream
    heap.alloc(MiB).free()
    heap.trim()
    assert heap.stats().held_bytes == 0


def test_free_never_asks_about_a_bare_handle(host):
    heap, handle = host.heap(), host.driver.create_stream()
    block = heap.alloc(MiB, stream=numpy.uint64(handle))
    host.driver.destroy_stream(handle)
    host.driver.fail_call(100)
    block.free()
    assert host.driver.fail_call(0) == 100
