"""The driver's copies between devices, with one device at both ends."""

import numpy
import pytest

WIDTH, HEIGHT = 77, 9


@pytest.mark.parametrize("stitch", [True, False])
@pytest.mark.parametrize(("to_pitch", "from_pitch"), [(WIDTH, WIDTH), (512, WIDTH), (WIDTH, 1024)])
def test_rows_arrive_and_the_gaps_are_untouched(device, stitch, to_pitch, from_pitch):
    heap, driver = device.heap(stitch=stitch), device.driver
    data = numpy.random.default_rng(0).integers(1, 256, (HEIGHT, from_pitch), "u1")
    to, source = heap.alloc(HEIGHT * to_pitch), heap.alloc(data.nbytes)
    source.upload(data)
    to.fill(0)
    driver.copy_from_peer(
        (to.ptr, WIDTH, HEIGHT, to_pitch), driver, (source.ptr, WIDTH, HEIGHT, from_pitch)
    )
    arrived = to.download().reshape(HEIGHT, to_pitch)
    assert numpy.array_equal(arrived[:, :WIDTH], data[:, :WIDTH])
    assert not arrived[:, WIDTH:].any()
