"""Refusals, pressure, statistics and private ranges."""

import gc

import pytest

import gpuheap
from support import GiB, MiB


def test_sizes_at_the_edges(heap):
    empty, one = heap.alloc(0), heap.alloc(1)
    assert (empty.nbytes, empty.ptr, one.nbytes) == (0, 0, 1)
    before = heap.stats()
    for size in -1, 2**63, 2**64 - 1, 2**64, 10**30:
        with pytest.raises(gpuheap.InvalidArgumentError):
            heap.alloc(size)
    for align in 0, 3, 768, 4 * MiB, -256:
        with pytest.raises(gpuheap.InvalidArgumentError):
            heap.alloc(1, align=align)
    for size in 2**62, 2**45:
        with pytest.raises(gpuheap.OutOfMemoryError):
            heap.alloc(size)
    assert heap.stats() == before


def test_refusal_gives_the_numbers_and_changes_nothing(device):
    heap = device.heap(limit="64MiB")
    kept = heap.alloc(40 * MiB)
    heap.alloc(10 * MiB).free()
    before = heap.stats()
    with pytest.raises(MemoryError, match=r"30.0 MiB, and 24.0 MiB is free under the 64.0 MiB"):
        heap.alloc(30 * MiB)
    assert heap.stats() == before
    assert kept.ptr


def test_limit_may_be_a_share_of_the_device(device):
    assert device.heap(limit="25%").limit == device.driver.total_bytes // 4


def test_statistics_count_requested_bytes(heap):
    first, second = heap.alloc(1001), heap.alloc(3 * MiB + 1)
    first.free()
    stats = heap.stats()
    assert (stats.live_bytes, stats.peak_live_bytes) == (second.nbytes, second.nbytes + 1001)
    assert (stats.live_blocks, stats.allocations, stats.held_bytes) == (1, 2, 6 * MiB)
    heap.trim()
    assert (heap.stats().held_bytes, heap.stats().peak_held_bytes) == (4 * MiB, 6 * MiB)
    heap.reset_peaks()
    assert heap.stats().peak_held_bytes == 4 * MiB


def test_unreachable_cycles_are_collected_once_under_pressure(device):
    heap = device.heap(limit=64 * MiB)
    collections, thresholds = [], gc.get_threshold()
    gc.set_threshold(10**9)
    gc.callbacks.append(lambda phase, _: collections.append(phase))
    try:
        for _ in range(4):
            cycle = [heap.alloc(16 * MiB)]
            cycle.append(cycle)
        del cycle
        assert heap.alloc(64 * MiB).ptr
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert collections == ["start", "stop"]


def test_pressure_callback_can_free_and_allocate(device):
    heap = device.heap(limit=16 * MiB)
    cache, asked = [heap.alloc(16 * MiB)], []

    def drop_cache(nbytes):
        asked.append(nbytes)
        with pytest.raises(gpuheap.OutOfMemoryError):
            heap.alloc(1)
        cache.clear()

    remove = heap.on_pressure(drop_cache)
    kept = heap.alloc(10 * MiB)
    remove()
    with pytest.raises(gpuheap.OutOfMemoryError):
        heap.alloc(kept.nbytes)
    assert asked == [10 * MiB]


def test_exception_of_a_pressure_callback_reaches_the_caller(device):
    heap = device.heap(limit=2 * MiB)
    heap.on_pressure(lambda nbytes: 1 / 0)
    with heap.alloc(2 * MiB), pytest.raises(ZeroDivisionError):
        heap.alloc(1)
    assert heap.alloc(1).ptr


def test_private_range_counts_in_the_limit_and_takes_idle_pages(device):
    heap = device.heap(limit=16 * MiB)
    heap.alloc(16 * MiB).free()
    start, size = heap._reserve_private(GiB)
    heap._commit_private(start + 4 * MiB, 4 * MiB, 2 * MiB)
    device.fill_at(start + 4 * MiB, 4 * MiB, 9)
    heap._commit_private(start, 12 * MiB, 2 * MiB)
    device.synchronize()
    assert device.read(start + 4 * MiB, 1) == b"\x09"
    assert heap.stats().held_bytes == 12 * MiB
    with pytest.raises(gpuheap.OutOfMemoryError):
        heap.alloc(6 * MiB)
    with pytest.raises(gpuheap.OutOfMemoryError):
        heap._commit_private(start + 12 * MiB, 6 * MiB, 2 * MiB)

    heap._release_private(start + 2 * MiB, 8 * MiB)
    assert heap.stats().held_bytes == 4 * MiB
    heap.validate()
    heap._unreserve_private(start, size)
    assert heap.stats().held_bytes == 0


def test_private_range_refuses_spans_that_are_not_its_pages(heap):
    start, size = heap._reserve_private(8 * MiB)
    for offset, length in (size, 2 * MiB), (0, MiB), (6 * MiB, 4 * MiB), (0, 0):
        with pytest.raises(gpuheap.InvalidArgumentError, match="one private range"):
            heap._commit_private(start + offset, length, 2 * MiB)
    heap._commit_private(start, size, GiB)
    pages_meet_at = -start % GiB  # Only if the range happens to cross a multiple of the page size.
    with pytest.raises(gpuheap.InvalidArgumentError, match="divides a page"):
        heap._release_private(start, 4 * MiB if pages_meet_at != 4 * MiB else 2 * MiB)
