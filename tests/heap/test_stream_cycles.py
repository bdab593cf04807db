"""A foreign stream object that refers to a buffer which was allocated on it."""

import gc
import weakref

import numpy as np
import pytest

from support import MiB


class ForeignStream:
    def __init__(self, heap):
        self.real = heap.stream()

    def __cuda_stream__(self):
        return 0, self.real.handle


HOLDERS = {
    "buffer": lambda buffer: buffer,
    "slice": lambda buffer: buffer[:16],
    "view": lambda buffer: buffer.view(),
    "all": lambda buffer: [buffer, buffer[:16], buffer[16:], buffer.view()],
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_cycle_is_collected(host, holder):
    heap = host.heap(limit=8 * MiB)
    for _ in range(4):
        stream = ForeignStream(heap)
        stream.scratch = HOLDERS[holder](heap.alloc(6 * MiB, stream=stream))
        del stream
    gc.collect()
    assert heap.stats().live_bytes == 0
    heap.validate()


@pytest.mark.parametrize("holder", [*HOLDERS, "array"])
def test_stream_stays_whole_while_anything_else_has_the_block(host, holder):
    heap = host.heap()
    stream = ForeignStream(heap)
    stream.scratch = heap.alloc(MiB, stream=stream)
    gc.collect()
    outside = HOLDERS.get(holder, lambda buffer: np.from_dlpack(buffer.view()))(stream.scratch[:99])
    alive = weakref.ref(stream)
    del stream
    gc.collect()
    assert alive().scratch.nbytes == heap.stats().live_bytes == MiB
    del outside
    gc.collect()
    assert (alive(), heap.stats().live_bytes) == (None, 0)
