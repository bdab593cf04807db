"""What only a GPU has: kernels that run side by side, and graphs."""

import numpy as np
import pytest

import gpuheap
from support.kernels import gpu_module

pytestmark = pytest.mark.gpu


@pytest.fixture
def heap():
    with gpuheap.Heap(driver="cuda") as heap:
        yield heap


def start(kernel, arena, words, results):
    arguments = arena.handle, words, results, len(words)
    gpu_module().get_function(kernel)((len(words) // 128,), (128,), arguments)


def test_kernels_on_several_streams_share_an_arena(heap):
    import cupy

    arena = heap.arena("256MiB")
    sizes = [cupy.full(8192, nbytes, np.uint64) for nbytes in (16, 16, 400, 4096)]
    sizes.append(cupy.full(256, 200000, np.uint64))
    wrong = [cupy.ones((20, len(words)), np.uint64) for words in sizes]
    streams = [cupy.cuda.Stream() for _ in sizes]
    for turn in range(20):
        for stream, words, results in zip(streams, sizes, wrong, strict=True):
            with stream:
                start("churn", arena, words, results[turn])

    assert arena.stats() == (0, 0, 256 << 20, 0, 0, 0)
    assert not any(results.get().any() for results in wrong)
    arena.validate()


def test_captured_launch_uses_the_memory_that_the_arena_gains_later(heap):
    import cupy

    arena = heap.arena("2MiB")
    sizes, pointers = cupy.full(4096, 4096, np.uint64), cupy.zeros(4096, np.uint64)
    gpu_module().get_function("allocate")
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        start("allocate", arena, sizes, pointers)
        graph = stream.end_capture()

    graph.launch(stream)
    before = arena.stats()
    assert before.failed_mallocs > 0
    arena.grow("16MiB")
    graph.launch(stream)
    after = arena.stats()
    assert after.live_blocks == before.live_blocks + 4096
    assert after.failed_mallocs == before.failed_mallocs
