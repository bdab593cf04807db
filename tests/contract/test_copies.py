import array
import ctypes
import gc
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import gpuheap
from gpuheap import InvalidArgumentError, _core
from gpuheap.stats import from_native
from support import KiB, MiB
from support.data import noise
from support.devices import Latch, in_thread
from support.processes import eventually, output_of

# Where the way of copying changes: the inline upload, a second thread, each size of chunk, and the
# largest upload that is staged whole.
BOUNDARIES = [64 * KiB, *(128 * KiB << shift for shift in range(10))]


def staging_stats(device):
    return from_native(_core.staging_stats(device.name))


@pytest.mark.parametrize("boundary", [2, 4 * KiB, 3 * 512 * KiB, 40 * MiB, *BOUNDARIES])
def test_round_trip_keeps_every_byte_and_touches_no_other(device, heap, boundary):
    for nbytes in boundary - 1, boundary, boundary + 1:
        data, buffer = noise(nbytes), heap.alloc(nbytes + 2)
        out = numpy.full(nbytes + 2, 0x55, "uint8")
        buffer.fill(0xAA)
        buffer[1:-1].upload(data)
        buffer[1:-1].download(out[1:-1])
        assert device.read(buffer.ptr, nbytes + 2) == b"\xaa" + data.tobytes() + b"\xaa"
        assert out.tobytes() == b"\x55" + data.tobytes() + b"\x55"


@pytest.mark.parametrize("boundary", [size for size in BOUNDARIES if size <= 4 * MiB])
def test_small_upload_behind_other_work_is_staged_and_keeps_every_byte(device, heap, boundary):
    stream, sizes = heap.stream(), (boundary - 1, boundary, boundary + 1)
    buffers = [heap.alloc(nbytes, stream) for nbytes in sizes]
    latch = device.latch(stream)
    for buffer in buffers:
        buffer.upload(noise(buffer.nbytes + 1)[1:])
    latch.release()
    for buffer in buffers:
        assert numpy.array_equal(buffer.download(), noise(buffer.nbytes + 1)[1:])


def test_copies_cross_the_pieces_of_a_stitched_block(device):
    heap = device.heap(limit=64 * MiB)
    blocks = [heap.alloc(8 * MiB) for _ in range(8)]
    del blocks[::2]
    stitched, data = heap.alloc(30 * MiB), noise(30 * MiB)
    assert heap.stats().stitched_allocations == 1
    stitched.upload(data)
    assert numpy.array_equal(stitched.download(), data)


def test_download_with_no_destination_returns_new_bytes(heap):
    buffer = heap.alloc(5)
    buffer.fill(7)
    out = buffer.download()
    assert (out.dtype, out.tolist(), out.flags.writeable) == ("uint8", [7] * 5, True)


def test_empty_buffer_copies_nothing(heap):
    buffer = heap.alloc(0)
    buffer.fill(1)
    buffer.upload(b"")
    buffer.copy_from(heap.alloc(0))
    assert buffer.download().shape == (0,)


@pytest.mark.parametrize("nbytes", [1, 4 * KiB, 64 * KiB, 64 * KiB + 1, 3 * MiB, 64 * MiB])
def test_pageable_source_may_be_overwritten_while_the_stream_is_stalled(device, heap, nbytes):
    """T2"""
    stream = heap.stream()
    buffer, source = heap.alloc(nbytes, stream), noise(nbytes).copy()
    gpuheap.trim_pinned(driver=device.name)  # Pinning the staging memory must not wait either.
    latch = device.latch(stream)
    buffer.upload(source)
    source[:] = 0
    latch.release()
    assert numpy.array_equal(buffer.download(), noise(nbytes))


def test_download_waits_for_its_stream_without_the_gil(device, heap):
    stream = heap.stream()
    buffer = heap.alloc(MiB, stream)
    latch = device.latch(stream)
    buffer.fill(9)
    download = in_thread(buffer.download)
    eventually(lambda: staging_stats(device).live_blocks > 0)
    assert not download.done()
    latch.release()
    assert (download.result() == 9).all()


def test_staging_memory_is_bounded_and_a_stalled_stream_holds_up_no_other(host):
    heap = host.heap()
    stalled, data = heap.stream(), noise(64 * MiB)
    hog, other = heap.alloc(64 * MiB, stalled), heap.alloc(20 * MiB)
    gpuheap.trim_pinned(driver="host")
    latch = host.latch(stalled)
    for _ in range(4):
        hog.upload(data)
    other.upload(data[: 20 * MiB])
    assert numpy.array_equal(other.download(), data[: 20 * MiB])
    fifth = in_thread(lambda: hog.upload(data[::-1]))
    latch.release()
    fifth.result()
    assert numpy.array_equal(hog.download(), data[::-1])
    assert staging_stats(host).peak_held_bytes == 256 * MiB


def test_threads_copy_at_the_same_time(heap):
    def round_trips(seed):
        buffer, data = heap.alloc(5 * MiB + seed, heap.stream()), noise(5 * MiB + seed, seed)
        for _ in range(5):
            buffer.fill(0)
            buffer.upload(data)
            assert numpy.array_equal(buffer.download(), data)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(round_trips, range(6)))


@pytest.mark.parametrize("cores", [1, 2])
def test_copy_threads_follow_the_cores_of_the_process(cores):
    if len(os.sched_getaffinity(0)) < cores:
        pytest.skip(f"needs {cores} cores")
    program = """
        import os, sys, threading, gpuheap
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
        heap = gpuheap.Heap(driver="host")
        stream = heap.stream()
        gate = threading.Event()
        stream.call(gate.wait)
        before = len(os.listdir("/proc/self/task"))
        heap.alloc(32 << 20, stream).upload(bytes(32 << 20))
        print(len(os.listdir("/proc/self/task")) - before)
        gate.set()
        stream.synchronize()
    """
    assert output_of(program, str(cores)) == str(cores - 1)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core has no helpers")
def test_download_calls_its_helpers_before_the_first_chunk_arrives():
    program = """
        import pathlib, threading, gpuheap
        from support.processes import eventually

        def helper_exists():
            names = pathlib.Path("/proc/self/task").glob("*/comm")
            return any(name.read_text() == "gpuheap-copy\\n" for name in names)

        heap = gpuheap.Heap(driver="host")
        stream = heap.stream()
        buffer = heap.alloc(2 << 20, stream)
        gate = threading.Event()
        stream.call(gate.wait)
        print(helper_exists())
        download = threading.Thread(target=buffer.download)
        download.start()
        try:
            eventually(helper_exists)
            print(download.is_alive())
        finally:
            gate.set()
            download.join()
    """
    assert output_of(program).split() == ["False", "True"]


SOURCES = {
    "bytes": lambda a: a.tobytes(),
    "bytearray": lambda a: bytearray(a.tobytes()),
    "array": lambda a: array.array("i", a.tobytes()),
    "read-only": lambda a: numpy.broadcast_to(a, a.shape),
    "Fortran order": numpy.asfortranarray,
    "every other column": lambda a: a.repeat(2, axis=1)[:, ::2],
    "backwards": lambda a: a[::-1].copy()[::-1],
    "strided memoryview": lambda a: memoryview(a.ravel().repeat(2))[::2],
    "dates": lambda a: a.view("datetime64[s]"),
    "records": lambda a: a.view([("Odd", "i4"), ("Other", "i4")]),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_any_host_array_is_uploaded_in_c_order(heap, kind):
    values, buffer = numpy.arange(24, dtype="int32").reshape(4, 6), heap.alloc(96)
    buffer.upload(SOURCES[kind](values))
    assert buffer.download().tobytes() == values.tobytes()


def test_download_into_a_strided_array_leaves_its_neighbours_alone(heap):
    values, buffer = numpy.arange(12, dtype="int32").reshape(3, 4), heap.alloc(48)
    whole = numpy.full((8, 3), -1, "int32")
    out = whole[::2].T
    buffer.upload(values)
    assert buffer.download(out) is out
    assert numpy.array_equal(out, values)
    assert (whole[1::2] == -1).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda b: b.upload(bytes(17)), "has 17 bytes, and the buffer at 0x.* has 16"),
        (lambda b: b.upload(bytes(15)), "has 15 bytes"),
        (lambda b: b.download(bytearray(17)), "has 17 bytes"),
        (lambda b: b.download(bytes(16)), "bytes, is read-only"),
        (lambda b: b.upload([0] * 16), "list lacks it"),
        (lambda b: b.upload(None), "NoneType lacks it"),
        (lambda b: b.upload(numpy.array([None, None])), "Python objects"),
        (lambda b: b.download(numpy.array([None, None])), "Python objects"),
        (lambda b: b.download(numpy.zeros(1, "O,M8[s]")), "references"),
        (lambda b: b[:8].upload(ctypes.c_void_p(1)), "pointer is no array"),
        (lambda b: b.fill(256), "0 to 255, not 256"),
        (lambda b: b.fill(-1), "0 to 255"),
        (lambda b: b.fill(1.0), "0 to 255"),
        (lambda b: b.fill(0, stream="main"), "A stream is"),
        (lambda b: b.fill(0, stream=b), "A stream is"),
        (lambda b: b[:17].fill(0), "no range within the buffer's 16 bytes"),
        (lambda b: b[-17:].fill(0), "no range"),
        (lambda b: b[8:4].fill(0), "no range"),
        (lambda b: b[: 2**70].fill(0), "no range"),
        (lambda b: b[::2].fill(0), "no step"),
        (lambda b: b[3].fill(0), "takes a slice"),
        (lambda b: b.copy_from(b[:8]), "source has 8 bytes"),
        (lambda b: b[:8].copy_from(b[7:15]), "overlap"),
        (lambda b: b.copy_from(bytes(16)), "Use upload"),
    ],
)
def test_wrong_call_names_its_cause_and_changes_nothing(heap, call, cause):
    buffer = heap.alloc(16)
    buffer.upload(bytes(range(16)))
    with pytest.raises(InvalidArgumentError, match=cause):
        call(buffer)
    assert buffer.download().tolist() == list(range(16))


def test_freed_or_closed_buffer_is_refused(heap):
    freed, other = heap.alloc(8), heap.alloc(8)
    freed.free()
    calls = [
        lambda b: b.fill(0),
        lambda b: b.upload(bytes(8)),
        lambda b: b.download(),
        lambda b: b.view(),
        lambda b: b[:4],
        lambda b: b.copy_from(other),
        lambda b: other.copy_from(b),
    ]
    for call in calls:
        with pytest.raises(InvalidArgumentError, match="was freed"):
            call(freed)
    heap.close()
    for call in calls:
        with pytest.raises(InvalidArgumentError, match="was closed"):
            call(other)


def test_slice_keeps_its_block(heap):
    buffer = heap.alloc(MiB)
    part = buffer[10:20][2:]
    assert (part.ptr - buffer.ptr, part.nbytes) == (12, 8)
    buffer.free()
    assert heap.stats().live_bytes == MiB
    part.free()
    assert heap.stats().live_bytes == 0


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


def test_forked_child_cannot_write_to_its_parents_buffer():
    program = """
        import os, warnings, gpuheap
        warnings.simplefilter("ignore", DeprecationWarning)
        heap = gpuheap.Heap(driver="host")
        buffer = heap.alloc(4 << 20)
        buffer.upload(bytes([1]) * (4 << 20))
        assert buffer.download().all()
        if os.fork() == 0:
            try:
                buffer.fill(0)
            except gpuheap.InvalidArgumentError as error:
                print(error, flush=True)
            own = heap.alloc(4 << 20)
            own.upload(bytes([2]) * (4 << 20))
            print(set(own.download().tolist()), flush=True)
            os._exit(0)
        os.wait()
        print(set(buffer.download().tolist()))
    """
    refusal, *contents = output_of(program).splitlines()
    assert "forked from" in refusal
    assert contents == ["{2}", "{1}"]
