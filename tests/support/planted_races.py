"""Races on live blocks and on pinned memory, for every driver: `planted_races.py wrong|right`.

All the programs run in one process, and what is new is printed after each. A comment names each
line that the finding must point to.
"""

import ctypes
import json
import sys

import numpy

import gpuheap
from support.devices import Latch, wait_unseen
from support.launches import launches

SIZE = 1 << 20
HALF = SIZE // 2

heap = gpuheap.heap()
stream, side, third = heap.stream(), heap.stream(), heap.stream()
kernels = launches()
random = numpy.random.default_rng(0)
finished = []  # A free is no part of any program here, so the blocks outlive them.


def zeroed(block):
    block.fill(0)
    stream.synchronize()
    finished.append(block)
    return block.ptr


def follow(later, earlier, wrong):
    later.wait((third if wrong else earlier).record())


def kernel_reads_what_a_kernel_writes(wrong):
    values = zeroed(heap.alloc(SIZE, stream=stream))  # allocated
    kernels.write(values, 0, SIZE, stream)()  # used_before
    follow(side, stream, wrong)
    kernels.read(values, 0, 64, side)()  # used


def kernel_overwrites_what_a_kernel_reads(wrong):
    values = zeroed(heap.alloc(SIZE, stream=stream))  # allocated
    kernels.read(values, 0, 64, stream)()  # used_before
    follow(side, stream, wrong)
    kernels.write(values, 0, SIZE, side)()  # used


def event_is_recorded_before_the_write(wrong):
    values = zeroed(heap.alloc(100, stream=stream))  # allocated
    too_early = stream.record()
    kernels.write(values, 0, 100, stream)()  # used_before
    side.wait(too_early if wrong else stream.record())
    kernels.read(values, 0, 100, side)()  # used


def write_is_hidden_behind_its_streams_later_reads(wrong):
    values = zeroed(heap.alloc(SIZE, stream=stream))  # allocated
    kernels.write(values, 0, SIZE, stream)()  # used_before
    for _ in range(50):
        kernels.read(values, 0, 64, stream)()
    follow(side, stream, wrong)
    gpuheap.memcpy_to_host(bytearray(64), values, 64, stream=side)  # used


def writer_is_stalled_until_the_reader_is_queued(wrong):
    values, latch = zeroed(heap.alloc(SIZE, stream=stream)), Latch()  # allocated
    stream.call(latch)
    kernels.write(values, 0, SIZE, stream)()  # used_before
    follow(side, stream, wrong)
    kernels.read(values, 0, 64, side)()  # used
    latch.release()


def parts_of_two_kernels_overlap(wrong):
    values, latch = zeroed(heap.alloc(SIZE, stream=stream)), Latch()  # allocated
    stream.call(latch)
    kernels.write(values, 0, HALF + wrong * HALF // 8, stream)()  # used_before
    kernels.write(values, HALF, HALF, side, value=2)()  # used
    latch.release()


def parts_of_a_small_block_overlap_by_a_byte(wrong):
    values = zeroed(heap.alloc(4096, stream=stream))  # allocated
    kernels.write(values, 0, 1001 + wrong, stream)()  # used_before
    kernels.write(values, 1001, 3095, side, value=2)()  # used


def parts_of_two_fills_overlap_by_a_byte(wrong):
    values = zeroed(heap.alloc(SIZE, stream=stream))  # allocated
    gpuheap.memset(values, 1, HALF + wrong, stream=stream)  # used_before
    gpuheap.memset(values + HALF, 1, HALF, stream=side)  # used


def kernel_reads_a_slice_that_is_being_filled(wrong):
    values = zeroed(heap.alloc(SIZE, stream=stream))  # allocated
    gpuheap.memset(values + HALF // 2, 1, 4096, stream=stream)  # used_before
    kernels.read(values + (HALF // 2 if wrong else HALF), 0, 4096, side)()  # used


def pipeline_gives_each_stream_an_offset(wrong):
    values = zeroed(heap.alloc(SIZE, stream=stream))  # allocated
    for offset, own in (0, stream), (HALF, side):
        gpuheap.memset(values + offset, 1, HALF, stream=own)  # used_before
        kernels.read(values, offset, 64, own)()
    gpuheap.memcpy_to_host(bytearray(8), values + HALF, 8, stream=stream if wrong else side)  # used


def wait_goes_missing_late_in_a_loop(wrong):
    values = zeroed(heap.alloc(4096, stream=stream))  # allocated
    for turn in range(1, 24):
        kernels.write(values, 0, 4096, stream, value=turn)()  # used_before
        follow(side, stream, wrong and turn >= 20)
        kernels.read(values, 0, 64, side)()  # used
        stream.wait(side.record())


def readers_share_weights_for_good(wrong):
    weights = zeroed(heap.alloc(SIZE, stream=stream))  # allocated
    for _ in range(40):
        for each in stream, side:
            kernels.read(weights, 0, 64, each)()  # used_before
    follow(stream, side, wrong)
    gpuheap.memset(weights, 1, SIZE, stream=stream)  # used


def staging_is_refilled_after_its_copy_has_long_run(wrong):
    table, staging = heap.alloc(4096, stream=stream), gpuheap.alloc_pinned(4096)
    numpy.asarray(staging)[:] = random.integers(256, size=4096)
    table.upload(staging)  # used
    wait_unseen(stream)
    if not wrong:
        stream.synchronize()
    numpy.asarray(staging)[4000] += 1
    stream.synchronize()


def staging_is_refilled_for_the_next_copy(wrong):
    table, staging = heap.alloc(SIZE, stream=stream), gpuheap.alloc_pinned(SIZE)
    for _ in range(6):
        numpy.asarray(staging)[:] = random.integers(256, size=SIZE)
        table.upload(staging)  # used
        if not wrong:
            stream.record().synchronize()


def staging_is_filled_by_the_stream_itself(wrong):
    table, staging, latch = heap.alloc(4096, stream=stream), gpuheap.alloc_pinned(4096), Latch()
    address = staging.ptr
    stream.call(latch)
    if not wrong:
        stream.call(lambda: ctypes.memmove(address, bytes(range(256)), 256))
    numpy.asarray(staging)[:] = random.integers(256, size=4096)
    table.upload(staging)  # used
    if wrong:
        ctypes.memmove(address, bytes(range(256)), 256)
    latch.release()
    stream.synchronize()


def each_copy_takes_new_pinned_memory(wrong):
    table = heap.alloc(4096, stream=stream)
    for turn in range(4):
        with gpuheap.alloc_pinned(4096) as staging:
            numpy.asarray(staging)[:] = random.integers(256, size=4096)
            table.upload(staging)  # used
            if wrong and turn == 3:
                numpy.asarray(staging)[0] += 1
        wait_unseen(stream)


def pause_waits_for_staging(wrong):
    table, staging = heap.alloc(4096, stream=stream), gpuheap.alloc_pinned(4096)
    numpy.asarray(staging)[:] = random.integers(256, size=4096)
    table.upload(staging)  # used
    if wrong:
        numpy.asarray(staging)[0] += 1
    gpuheap.pause()
    numpy.asarray(staging)[1] += 1
    gpuheap.resume()


def closing_another_heap_is_no_wait_for_staging(wrong):
    table, staging = heap.alloc(4096, stream=stream), gpuheap.alloc_pinned(4096)
    numpy.asarray(staging)[:] = random.integers(256, size=4096)
    with gpuheap.Heap() as own:
        finished.append(own.alloc(64, stream=own.stream()))
        table.upload(staging)  # used
    if not wrong:
        stream.synchronize()
    numpy.asarray(staging)[0] += 1


def closing_waits_for_staging_whose_target_is_freed(wrong):
    staging = gpuheap.alloc_pinned(4096)
    numpy.asarray(staging)[:] = random.integers(256, size=4096)
    with gpuheap.Heap() as own, own.alloc(4096, stream=own.stream()) as table:
        table.upload(staging)  # used
        if wrong:
            numpy.asarray(staging)[0] += 1
    numpy.asarray(staging)[1] += 1


def closing_waits_for_staging(wrong):
    staging = gpuheap.alloc_pinned(4096)
    numpy.asarray(staging)[:] = random.integers(256, size=4096)
    with gpuheap.Heap() as own:
        table = own.alloc(4096, stream=own.stream())
        table.upload(staging)  # used
        if wrong:
            numpy.asarray(staging)[0] += 1
    numpy.asarray(staging)[1] += 1


PROGRAMS = [
    each for each in list(globals().values()) if getattr(each, "__module__", "") == __name__
]
PROGRAMS = [each for each in PROGRAMS if each not in (zeroed, follow)]

if __name__ == "__main__":
    for program in PROGRAMS:
        program(sys.argv[1] == "wrong")
        print(json.dumps([program.__name__, [each.as_json() for each in gpuheap.verify()]]))
