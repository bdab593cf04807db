import numpy
import pytest

from gpuheap import InvalidArgumentError
from support import KiB, MiB
from support.data import noise


def padded_rows(device, buffer):
    device.synchronize()
    raw = numpy.frombuffer(device.read(buffer.ptr, buffer.nbytes), "uint8")
    return raw.reshape(buffer.height, buffer.pitch)


@pytest.mark.parametrize(
    ("width", "height"),
    [(1, 1), (3, 7), (512, 5), (513, 300), (2004, 5000), (1, 70000), (9 * MiB + 1, 3)],
)
def test_rows_go_up_and_come_down_and_the_padding_stays(device, heap, width, height):
    buffer, data = heap.alloc_pitched(width, height), noise(width * height).reshape(height, width)
    assert (buffer.pitch % 512, buffer.ptr % 512) == (0, 0)
    assert width <= buffer.pitch < width + 512
    assert (buffer.width_bytes, buffer.height) == (width, height)
    assert buffer.nbytes == heap.stats().live_bytes == buffer.pitch * height
    buffer.fill(0xEE)
    buffer.upload(data)
    on_device = padded_rows(device, buffer)
    assert numpy.array_equal(on_device[:, :width], data)
    assert (on_device[:, width:] == 0xEE).all()
    assert numpy.array_equal(buffer.download(), data)


@pytest.mark.parametrize(("width", "height"), [(3, 7), (513, 3000), (300 * KiB, 3)])
def test_rows_go_up_without_waiting_for_the_stream(device, heap, width, height):
    buffer, latch = heap.alloc_pitched(width, height), device.latch(None)
    buffer.upload(noise(width * height))
    latch.release()
    assert numpy.array_equal(buffer.download().ravel(), noise(width * height))


def test_array_with_the_padding_is_copied_as_it_is(heap):
    buffer = heap.alloc_pitched(100, 3)
    buffer.upload(noise(3 * 512))
    assert numpy.array_equal(buffer.download(), noise(3 * 512).reshape(3, 512)[:, :100])
    assert buffer.download(bytearray(3 * 512)) == noise(3 * 512).tobytes()


def test_rectangle_is_filled_and_copied_alone(device, heap):
    buffer, expected = heap.alloc_pitched(40, 10), numpy.zeros((10, 512), "uint8")
    buffer.fill(0)
    buffer[2:5, 7:20].fill(1)
    expected[2:5, 7:20] = 1
    buffer[6:, 1:4].upload(noise(12))
    expected[6:, 1:4] = noise(12).reshape(4, 3)
    buffer[:1].fill(2)
    expected[:1] = 2
    assert numpy.array_equal(padded_rows(device, buffer), expected)
    assert numpy.array_equal(buffer[1:8, 2:9].download(), expected[1:8, 2:9])


def test_rows_are_copied_between_pitched_and_plain_buffers(heap):
    plain, narrow, wide = heap.alloc(77 * 9), heap.alloc_pitched(77, 9), heap.alloc_pitched(KiB, 9)
    plain.upload(noise(77 * 9))
    narrow.copy_from(plain)
    wide[:, 600:677].copy_from(narrow)
    plain.fill(0)
    plain.copy_from(wide[:, 600:677])
    assert numpy.array_equal(plain.download(), noise(77 * 9))


def test_columns_of_one_buffer_are_copied_side_by_side(heap):
    buffer, data = heap.alloc_pitched(64, 4), noise(256).reshape(4, 64).copy()
    buffer.upload(data)
    buffer[:3, 16:32].copy_from(buffer[1:, :16])
    data[:3, 16:32] = data[1:, :16]
    assert numpy.array_equal(buffer.download(), data)
    for to, source in (buffer[:, :16], buffer[:, 15:31]), (buffer[:3, 15:31], buffer[1:, :16]):
        with pytest.raises(InvalidArgumentError, match="overlap"):
            to.copy_from(source)


def test_view_steps_over_the_padding(heap):
    buffer = heap.alloc_pitched(30 * 4, 5)
    whole, deeper = buffer.view("float32"), buffer.view("float32", (4, 10, 3))
    assert (whole.shape, whole.strides) == ((5, 30), (512, 4))
    assert (deeper.shape, deeper.strides) == ((4, 10, 3), (512, 12, 4))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda h, b: b.upload(bytes(100)), "has 120 in 3 rows of 40"),
        (lambda h, b: b.copy_from(h.alloc_pitched(512, 3)), "source has 1536 bytes"),
        (lambda h, b: h.alloc_pitched(256, 4).upload(numpy.ones((4, 64))), "Check the type"),
        (lambda h, b: b[:4], "3 rows"),
        (lambda h, b: b[:, :41], "40 bytes a row"),
        (lambda h, b: b.view("float32", (3, 11)), "takes 44 bytes, and the row has 40"),
        (lambda h, b: b.view("float32", (4, 10)), "counts rows"),
        (lambda h, b: b.copy_from(h.alloc_pitched(30, 4)), "Rows of 30 bytes"),
        (lambda h, b: h.alloc_pitched(2**40, 2**40), "too large"),
        (lambda h, b: h.alloc_pitched(-1, 2), "negative"),
    ],
)
def test_wrong_shape_is_refused(heap, call, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        call(heap, heap.alloc_pitched(40, 3))


def test_no_rows_or_no_width_give_an_empty_buffer(heap):
    for shape in (0, 5), (5, 0):
        buffer = heap.alloc_pitched(*shape)
        assert (buffer.nbytes, buffer.download().shape) == (0, shape[::-1])


def test_plain_buffer_has_no_pitch(heap):
    buffer = heap.alloc(8)
    assert (buffer.pitch, buffer.width_bytes, buffer.height) == (None, None, None)
