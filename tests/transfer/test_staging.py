"""Pageable copies on their way through pinned chunks, and the threads that move them."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import gpuheap
from support import KiB, MiB
from support.data import noise
from support.devices import in_thread, staging_stats
from support.processes import eventually, output_of

# Where the way of copying changes: the inline upload, a second thread, each size of chunk, and the
# largest upload that is staged whole.
BOUNDARIES = [64 * KiB, *(128 * KiB << shift for shift in range(10))]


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


@pytest.mark.parametrize("nbytes", [1, 4 * KiB, 64 * KiB, 64 * KiB + 1, 3 * MiB, 64 * MiB])
def test_pageable_source_may_be_overwritten_while_the_stream_is_stalled(device, heap, nbytes):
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
