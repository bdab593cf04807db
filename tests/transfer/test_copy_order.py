"""Fills and copies among streams: what they wait for, and what they keep alive."""

import gc
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

from gpuheap import InvalidArgumentError
from support import KiB, MiB
from support.data import noise
from support.devices import Latch, in_thread, staging_stats
from support.processes import eventually


def test_named_stream_follows_the_buffers_own(device, heap):
    own, other = heap.stream(), heap.stream()
    buffer = heap.alloc(KiB, own)
    latch = device.latch(own)
    buffer.fill(1)
    buffer[:8].fill(2, other)
    filled = other.record()
    assert not filled.done
    latch.release()
    filled.synchronize()
    assert buffer.download().tolist() == [2] * 8 + [1] * (KiB - 8)


def test_named_stream_keeps_the_block_from_reuse(device, heap):
    other, buffer = heap.stream(), heap.alloc(MiB)
    latch, address = device.latch(other), buffer.ptr
    buffer.fill(1, other)
    buffer.free()
    successor = heap.alloc(MiB)
    assert successor.ptr != address
    latch.release()


@pytest.mark.parametrize("how", ["as the stream", "stream.wait(event)", "stream.wait(stream)"])
def test_event_holds_back_the_work(device, heap, how):
    producer, own = heap.stream(), heap.stream()
    buffer = heap.alloc(KiB, own)
    latch = device.latch(producer)
    device.fill(buffer, 1, producer)
    if how == "as the stream":
        buffer.fill(2, producer.record())
    else:
        own.wait(producer.record() if "event" in how else producer)
        buffer.fill(2)
    assert not own.record().done
    latch.release()
    producer.synchronize()
    assert (buffer.download() == 2).all()


def test_buffer_keeps_its_stream(heap):
    buffer = heap.alloc(8, heap.stream())
    gc.collect()
    buffer.fill(3)
    assert buffer.download().tolist() == [3] * 8


def test_buffer_of_another_threads_own_stream_is_read_in_order(device, heap):
    def start():
        buffer = heap.alloc(KiB, stream=2)
        latch = device.latch(2)
        buffer.fill(5)
        handed_over.put((buffer, latch))
        finished.wait()

    handed_over, finished = queue.Queue(), threading.Event()
    owner = in_thread(start)
    buffer, latch = handed_over.get()
    reader = heap.stream()
    buffer[:1].fill(6, reader)
    assert not reader.record().done
    latch.release()
    assert buffer.download(stream=reader).tolist() == [6] + [5] * (KiB - 1)
    finished.set()
    owner.result()


def test_buffer_on_a_per_thread_stream_is_in_order_for_its_owner_and_for_later_threads(host):
    def in_a_thread_that_ends(function):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()

    def stalled_fill(buffer, value):
        latch = host.latch(2)
        buffer.fill(value)
        return buffer, latch

    def queue_a_copy(buffer):
        copy = heap.alloc(8, reader)
        copy.copy_from(buffer, reader)
        assert not reader.record().done
        return copy

    heap = host.heap()
    reader, mine = heap.stream(), heap.alloc(8, stream=2)
    # A new thread often gets the id of one that has ended.
    theirs, first = in_a_thread_that_ends(lambda: stalled_fill(heap.alloc(8, stream=2), 7))
    copy = in_a_thread_that_ends(lambda: queue_a_copy(theirs))
    first.release()
    assert (copy.download() == 7).all()
    _, second = in_a_thread_that_ends(lambda: stalled_fill(mine, 9))
    copy = queue_a_copy(mine)
    second.release()
    assert (copy.download() == 9).all()


def test_copy_between_buffers_is_ordered_with_both_their_streams(device, heap):
    source, target = heap.alloc(MiB, heap.stream()), heap.alloc(MiB, own := heap.stream())
    source.fill(1)
    latch = device.latch(own)
    target.copy_from(source)
    source.fill(2)
    latch.release()
    assert (target.download() == 1).all()
    assert (source.download() == 2).all()


def test_copy_between_devices(host, monkeypatch):
    monkeypatch.setenv("GPUHEAP_HOST_DEVICES", "2")
    near, far = host.heap(), host.heap(device=1)
    source, own = near.alloc(3 * MiB), far.stream()
    target = far.alloc(3 * MiB, own)
    source.upload(noise(3 * MiB))
    latch, address = Latch(), source.ptr
    own.call(latch)
    target.copy_from(source, own)
    source.free()
    assert near.alloc(3 * MiB).ptr != address
    latch.release()
    assert numpy.array_equal(target.download(), noise(3 * MiB))
    with pytest.raises(InvalidArgumentError, match="stream belongs to device 0"):
        target.fill(0, near.stream())


def test_buffer_freed_and_heap_closed_by_another_thread_outlast_the_copy(host):
    heap = host.heap()
    buffer, other = heap.alloc(MiB), heap.stream()
    buffer.fill(4)
    latch = host.latch(other)
    download = in_thread(lambda: buffer.download(stream=other))
    eventually(lambda: staging_stats(host).live_blocks > 0)
    buffer.free()
    closing = in_thread(heap.close)
    latch.release()
    closing.result()
    assert (download.result() == 4).all()
    eventually(lambda: heap.stats().held_bytes == 0)


def test_capture_refuses_what_a_replay_could_not_repeat(device, heap):
    stream = heap.stream()
    buffer, outside = heap.alloc(KiB, stream), heap.alloc(KiB)
    device.begin_capture(stream)
    with pytest.raises(InvalidArgumentError, match="pinned memory only"):
        buffer.upload(bytes(KiB))
    with pytest.raises(InvalidArgumentError, match="download could not wait"):
        buffer.download()
    with pytest.raises(InvalidArgumentError, match="no part of it"):
        buffer.fill(0, heap.stream())
    buffer.fill(1)
    buffer.copy_from(outside)
    outside.fill(1, stream)
    device.end_capture(stream)()
