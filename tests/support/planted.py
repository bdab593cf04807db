"""Programs with one error each, and their corrected twins: `planted.py NAME wrong|right`.

A comment names each line that a finding must point to.
"""

import contextlib
import sys

import numpy

import gpuheap
from support.devices import Latch, wait_unseen
from support.launches import launches

heap = gpuheap.heap()
stream, side = heap.stream(), heap.stream()
kernels = launches()
random = numpy.random.default_rng(0)


def no_bound_test(wrong):
    values = heap.alloc(501 * 4, stream=stream)  # allocated
    kernels.write(values.ptr, 0, (512 if wrong else 501) * 4, stream)()  # used
    stream.synchronize()
    values.free()


def one_byte_past(wrong):
    values = heap.alloc(1001, stream=stream)  # allocated
    kernels.write(values.ptr, 0, 1001 + wrong, stream, value=0xFF)()  # used


def one_byte_before(wrong):
    values = heap.alloc(3 << 20, stream=stream)  # allocated
    kernels.write(values.ptr, -wrong, 100, stream)()  # used


def overrun_of_a_block_live_at_exit(wrong):
    pointer = gpuheap.malloc(4096)  # allocated
    kernels.write(pointer, 0, 4096 + 8 * wrong, stream)()  # used


def overrun_into_neighbours(wrong):
    source = heap.alloc(256, stream=stream)  # allocated
    neighbours = [heap.alloc(256, stream=stream) for _ in range(3)]
    for neighbour in neighbours:
        neighbour.fill(0)
    kernels.write(source.ptr, 0, 3000 if wrong else 256, stream)()  # used
    for neighbour in neighbours:
        kernels.read(neighbour.ptr, 0, 256, stream)()
    stream.synchronize()


def read_past_the_end(wrong):
    values = heap.alloc(4096, stream=stream)  # allocated
    values.fill(0)
    kernels.read(values.ptr, 0, 4096 + wrong, stream)()
    stream.synchronize()


def read_before_the_start(wrong):
    values = heap.alloc(4096, stream=stream)  # allocated
    values.fill(0)
    kernels.read(values.ptr, -wrong, 16, stream)()
    stream.synchronize()


def fill_past_the_end(wrong):
    pointer = gpuheap.malloc(1000)  # allocated
    with contextlib.suppress(gpuheap.InvalidArgumentError):
        gpuheap.memset(pointer, 0, 1000 + wrong)  # used


def write_after_free(wrong):
    values = heap.alloc(4096, stream=stream)  # allocated
    values.fill(0)
    write = kernels.write(values.ptr + 64, 0, 8, stream)
    if wrong:
        values.free()  # freed
        heap.alloc(4096, stream=stream).fill(0)
    write()  # used
    stream.synchronize()


def write_after_free_on_a_busy_stream(wrong):
    values = heap.alloc(4096, stream=stream)  # allocated
    latch = Latch()
    stream.call(latch)
    kernels.write(values.ptr, 0, 4096, stream)()
    write = kernels.write(values.ptr + 64, 0, 8, stream)
    if wrong:
        values.free()  # freed
    write()  # used
    values.free()
    latch.release()


def download_after_free(wrong):
    pointer = gpuheap.malloc(64)  # allocated
    gpuheap.memset(pointer, 0, 64)
    if wrong:
        gpuheap.free(pointer)  # freed
    with contextlib.suppress(gpuheap.InvalidArgumentError):
        gpuheap.memcpy_to_host(bytearray(64), pointer, 64)  # used


def double_free(wrong):
    pointer = gpuheap.malloc(64)  # allocated
    gpuheap.free(pointer)  # freed
    with contextlib.suppress(gpuheap.InvalidArgumentError):
        gpuheap.free(pointer if wrong else 0)  # used


def free_of_an_inner_pointer(wrong):
    pointer = gpuheap.malloc(64)  # allocated
    with contextlib.suppress(gpuheap.InvalidArgumentError):
        gpuheap.free(pointer + 8 * wrong)  # used


def free_under_a_fill(wrong):
    values = heap.alloc(4096, stream=stream)  # allocated
    gpuheap.memset(values.ptr, 0, 4096, stream=side)  # used
    if not wrong:
        values.used_on(side)
    values.free()  # freed
    side.synchronize()


def free_under_a_kernel_that_has_long_run(wrong):
    values = heap.alloc(4096, stream=stream)  # allocated
    values.fill(0)
    side.wait(stream)
    kernels.read(values.ptr, 0, 4096, side)()  # used
    wait_unseen(side)
    if not wrong:
        stream.wait(side.record())
    values.free()  # freed


def free_under_a_stalled_kernel(wrong):
    values = heap.alloc(4096, stream=stream)  # allocated
    latch = Latch()
    side.call(latch)
    kernels.write(values.ptr, 0, 4096, side)()  # used
    if not wrong:
        latch.release()
        side.record().synchronize()
    values.free()  # freed
    latch.release()


def download_of_nothing(wrong):
    values = heap.alloc(4096, stream=stream)  # allocated
    if not wrong:
        kernels.write(values.ptr, 0, 4096, stream, value=0xFF)()
    values.download()  # used


def download_of_half(wrong):
    values = heap.alloc(4096, stream=stream)  # allocated
    values[: 2048 if wrong else 4096].fill(1)
    values.download()  # used


def download_after_too_few_threads(wrong):
    values = heap.alloc(4096, stream=stream)  # allocated
    kernels.write(values.ptr, 0, 4096 - (512 if wrong else 511), stream)()
    values.download()  # used


def download_after_a_kernel_that_only_reads(wrong):
    values = heap.alloc(4096, stream=stream)  # allocated
    (kernels.read if wrong else kernels.write)(values.ptr, 0, 4096, stream)()
    values.download()  # used


def matrix_uploaded_every_turn(wrong):
    matrix, residual = random.random((64, 64)), heap.alloc(4096, stream=stream)
    on_device = heap.alloc(matrix.nbytes, stream=stream)
    for turn in range(30):
        matrix[-1, -1] += not wrong
        on_device.upload(matrix)  # allocated
        kernels.write(residual.ptr, 0, 4096, stream)()
        if turn % 10 == 0:
            residual.download()


def constant_built_on_the_host(wrong):
    values = heap.alloc(4096, stream=stream)
    values.upload(numpy.full(512, 2.5)) if wrong else values.fill(0)  # allocated


def down_and_straight_up(wrong):
    result, other = heap.alloc(4096, stream=stream), heap.alloc(4096, stream=stream)
    result.upload(random.random(512))
    on_host = result.download()
    on_host[0] += not wrong
    other.upload(on_host)  # allocated


def never_used(wrong):
    values = heap.alloc(1 << 20, stream=stream)  # allocated
    if not wrong:
        values[-4:].fill(0)
    values.free()


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2] == "wrong")
