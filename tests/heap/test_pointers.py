"""The calls on plain integers, in Python and in C."""

import ctypes
import re

import numpy
import pytest

import gpuheap
from gpuheap import InvalidArgumentError
from support import KiB, MiB, c_calls
from support.data import noise
from support.devices import in_thread


def read(calls, ptr, nbytes, stream=None, **options):
    out = bytearray(nbytes)
    calls.memcpy_to_host(out, ptr, nbytes, stream, **options)
    return bytes(out)


def test_five_calls_work_together(calls, shared_heap):
    live = shared_heap.stats().live_bytes
    ptr = calls.malloc(3 * MiB)
    assert (ptr % 256, shared_heap.stats().live_bytes - live) == (0, 3 * MiB)
    calls.memset(ptr, 0xAB, 3 * MiB)
    calls.memcpy_to_device_async(ptr + 5, noise(3 * MiB), 2 * MiB)
    expected = b"\xab" * 5 + noise(3 * MiB)[: 2 * MiB].tobytes() + b"\xab" * (MiB - 5)
    assert read(calls, ptr, 3 * MiB) == expected
    calls.free(ptr)
    assert shared_heap.stats().live_bytes == live


def test_nothing_is_null_and_harmless(calls, shared_heap):
    before = shared_heap.stats()
    assert calls.malloc(0) == 0
    calls.memset(0, 1, 0)
    calls.memcpy_to_device_async(0, b"", 0)
    calls.memcpy_to_host(bytearray(), 0, 0)
    calls.free(0)
    assert shared_heap.stats() == before


def test_freed_block_waits_for_every_stream_and_the_host_for_none(device, calls, shared_heap):
    stream, ptr = shared_heap.stream(), calls.malloc(MiB)
    latch = device.latch(stream)
    calls.memset(ptr, 1, MiB, stream)
    calls.free(ptr)
    successor = calls.malloc(MiB)
    assert successor != ptr
    latch.release()
    calls.free(successor)


def test_new_block_is_not_what_a_stalled_stream_still_writes(device, calls, shared_heap):
    stream = shared_heap.stream()
    buffer, latch = shared_heap.alloc(MiB, stream), device.latch(stream)
    address = buffer.ptr
    buffer.fill(1)
    buffer.free()
    ptr = calls.malloc(MiB)
    assert ptr != address
    latch.release()
    calls.free(ptr)


def test_source_may_be_overwritten_while_the_stream_is_stalled(device, calls, shared_heap):
    stream, ptr, source = shared_heap.stream(), calls.malloc(64 * MiB), noise(64 * MiB).copy()
    latch = device.latch(stream)
    calls.memcpy_to_device_async(ptr, source, 64 * MiB, stream)
    source[:] = 0
    latch.release()
    assert read(calls, ptr, 64 * MiB, stream) == noise(64 * MiB).tobytes()
    calls.free(ptr)


@pytest.mark.parametrize("nbytes", [KiB, 5 * MiB])
def test_each_thread_has_its_own_default_stream(device, calls, nbytes):
    mine, theirs = calls.malloc(nbytes), calls.malloc(nbytes)
    calls.memset(mine, 1, nbytes, per_thread=True)
    device.synchronize(2)
    latch = device.latch(2)
    calls.memset(mine, 2, nbytes, per_thread=True)

    def in_the_other_thread():
        calls.memcpy_to_device_async(theirs, noise(nbytes), nbytes, per_thread=True)
        return [read(calls, ptr, nbytes, per_thread=True) for ptr in (mine, theirs)]

    assert in_thread(in_the_other_thread).result() == [b"\1" * nbytes, noise(nbytes).tobytes()]
    latch.release()
    assert read(calls, mine, nbytes, per_thread=True) == b"\2" * nbytes
    calls.free(mine)
    calls.free(theirs)


def test_per_thread_changes_only_a_null_stream(calls, shared_heap):
    stream, ptr, events = shared_heap.stream(), calls.malloc(8), []
    with gpuheap.subscribe(events.append):
        for named, per_thread in (None, False), (None, True), (0, True), (1, True), (stream, True):
            calls.memset(ptr, 0, 8, named, per_thread)
    assert [event.stream for event in events] == [0, 2, 2, 1, stream.handle]
    calls.free(ptr)


@pytest.mark.parametrize(("offset", "count"), [(0, 1001), (1, 1000), (1000, 1), (8, 2**62)])
def test_range_past_the_block_names_it_and_changes_nothing(calls, offset, count):
    ptr, host = calls.malloc(1000), bytearray(b"\7" * 1001)
    calls.memset(ptr, 1, 1000)
    for call in (
        lambda: calls.memset(ptr + offset, 0, count),
        lambda: calls.memcpy_to_device_async(ptr + offset, host, count),
        lambda: calls.memcpy_to_host(host, ptr + offset, count),
    ):
        with pytest.raises(InvalidArgumentError, match=f"the block of 1000 bytes at {ptr:#x}"):
            call()
    assert (read(calls, ptr, 1000), host) == (b"\1" * 1000, b"\7" * 1001)
    calls.free(ptr)


def test_wrong_free_says_whose_the_pointer_is_and_changes_nothing(calls, shared_heap, heap):
    ptr, freed = calls.malloc(1000), calls.malloc(MiB)
    buffers, on_host = [shared_heap.alloc(300), heap.alloc(300)], numpy.zeros(8)
    calls.free(freed)
    before = shared_heap.stats()
    for wrong, cause in [
        (ptr + 8, f"8 bytes into the block of 1000 bytes at {ptr:#x}"),
        (freed, "freed already"),
        (on_host.ctypes.data, "gpuheap did not allocate it"),
        *((b.ptr, f"300 bytes at {b.ptr:#x} belongs to a Buffer") for b in buffers),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"Cannot free {wrong:#x}: .*{cause}"):
            calls.free(wrong)
    assert shared_heap.stats() == before
    calls.free(ptr)


def test_freed_or_foreign_memory_is_not_written(calls):
    freed, on_host = calls.malloc(MiB), numpy.zeros(8)
    calls.free(freed)
    with pytest.raises(InvalidArgumentError, match="no live block"):
        calls.memset(freed + 16, 1, 8)
    for wrong in on_host.ctypes.data, 0:
        with pytest.raises(InvalidArgumentError, match="no block of device memory"):
            calls.memset(wrong, 1, 8)
    assert not on_host.any()


def test_copies_reach_buffers_of_any_heap_and_stitched_ones(device, calls):
    heap = device.heap(limit=32 * MiB)
    blocks = [heap.alloc(4 * MiB) for _ in range(8)]
    del blocks[::2]
    stitched = heap.alloc(12 * MiB)
    address = stitched.ptr
    calls.memset(address + 11 * MiB, 3, MiB)
    assert (stitched[11 * MiB :].download() == 3).all()
    stitched.free()
    heap.alloc(4 * MiB)
    with pytest.raises(InvalidArgumentError, match="no live block"):
        calls.memset(address + MiB, 0, 1)


def test_copies_reach_the_committed_part_of_a_private_range(calls, heap):
    address, _ = heap._reserve_private(8 * MiB)
    heap._commit_private(address, 4 * MiB, 2 * MiB)
    calls.memset(address + MiB, 6, 3 * MiB)
    assert (heap._borrow(address + MiB, 3 * MiB, None).download() == 6).all()
    for offset in 3 * MiB, 5 * MiB:
        with pytest.raises(InvalidArgumentError):
            calls.memset(address + offset, 0, MiB + 1)


def test_pinned_end_of_a_copy_is_checked_too(device, calls):
    ptr, memory = calls.malloc(KiB), gpuheap.alloc_pinned(100, driver=device.name)
    address = memory.ptr
    with pytest.raises(InvalidArgumentError, match="pinned block of 100 bytes"):
        calls.memcpy_to_host(address, ptr, 101)
    memory.free()
    with pytest.raises(InvalidArgumentError, match="was freed"):
        calls.memcpy_to_device_async(ptr, address, 8)
    with pytest.raises(InvalidArgumentError, match="null"):
        calls.memcpy_to_host(0, ptr, 8)
    calls.free(ptr)


def test_python_checks_the_host_array_and_fills_only_count_bytes(shared_heap):
    ptr, out = gpuheap.malloc("1KiB"), numpy.full(16, 9, "uint8")
    gpuheap.memset(numpy.uint64(ptr), 1, KiB)
    gpuheap.memcpy_to_host(out[::2], ptr, 3)
    assert out.tolist() == [1, 9] * 3 + [9] * 10
    for call, cause in [
        (lambda: gpuheap.memcpy_to_host(out, ptr, 17), "host array, which has 16"),
        (lambda: gpuheap.memcpy_to_device_async(ptr, out, 17), "host array, which has 16"),
        (lambda: gpuheap.memset(ptr, 0, -1), "negative"),
        (lambda: gpuheap.memset(-1, 0, 1), "A pointer is"),
        (lambda: gpuheap.free(None), "A pointer is"),
        (lambda: gpuheap.malloc(1, device=99), "no device 99"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            call()
    gpuheap.free(ptr)


def test_too_large_a_block_is_an_error(calls):
    with pytest.raises(gpuheap.OutOfMemoryError, match=re.escape("asked for 1.0 PiB")):
        calls.malloc(2**50)
    with pytest.raises(InvalidArgumentError, match="too large"):
        calls.malloc(2**64 - 1)


def test_stream_ordered_block_is_reused_at_once_on_its_stream_alone(device, shared_heap):
    own, other = shared_heap.stream(), shared_heap.stream()
    ptr, latch = c_calls.malloc_async(MiB, own), device.latch(own)
    c_calls.free_async(ptr, own)
    elsewhere = c_calls.malloc_async(MiB, other)
    assert elsewhere != ptr
    assert c_calls.malloc_async(MiB, own) == ptr
    latch.release()
    for each in ptr, elsewhere:
        c_calls.free(each)


@pytest.mark.parametrize("ordered", [True, False])
def test_stream_ordered_block_waits_for_the_stream_of_its_free(device, shared_heap, ordered):
    own, other = shared_heap.stream(), shared_heap.stream()
    ptr, latch = c_calls.malloc_async(MiB, own), device.latch(other)
    c_calls.free_async(ptr, other) if ordered else c_calls.free(ptr)
    successor = c_calls.malloc_async(MiB, own)
    assert successor != ptr
    latch.release()
    c_calls.free(successor)


def test_c_errors_have_text_and_null_arguments_are_refused(shared_heap):
    library, ptr = c_calls.library, ctypes.c_void_p(1)
    assert len({library.gpuheapGetErrorString(result) for result in range(5)}) == 5
    assert library.gpuheapAlloc(None, ctypes.c_size_t(1)) == 1
    assert library.gpuheapGetLastError() == b"The argument `ptr` is null."
    assert in_thread(library.gpuheapGetLastError).result() == b""
    assert library.gpuheapAllocEx(ctypes.byref(ptr), ctypes.c_size_t(2**50), None) == 2
    assert ptr.value is None
    assert library.gpuheapFreeEx(None, None) == 0
    assert library.gpuheapSubscribe(None, None, None) == 1
    assert library.gpuheapUnsubscribe(ctypes.c_uint64(0)) == 1
