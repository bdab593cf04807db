"""What a buffer's fills, copies and slices take, give and refuse."""

import array
import ctypes

import numpy
import pytest

from gpuheap import InvalidArgumentError
from support import MiB
from support.data import noise
from support.processes import output_of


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
