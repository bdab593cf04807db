"""CUDA makes a call wait while the queue that it adds to is full. No allocation may get caught."""

import textwrap

import pytest

from support.processes import output_of

# Only the simulator can tell when a queue is full.
PRELUDE = """
    import ctypes, faulthandler
    import gpuheap
    from gpuheap import _core
    from support import MiB
    from support.devices import Latch, in_thread

    faulthandler.dump_traceback_later(25, exit=True)
    heap = gpuheap.heap()
    full, other, latch = heap.stream(), heap.stream(), Latch()
    cupy, target = _core.LibraryHeap(heap, "cupy"), heap.alloc(64, stream=full)

    def fill_queue(callback):
        full.call(callback)
        filling = in_thread(lambda: [target.fill(0) for _ in range(1100)])
        ctypes.CDLL("libcuda.so.1").simulatedWaitForFullQueue()
        return filling
"""


def run(simulator, program):
    return output_of(textwrap.dedent(PRELUDE) + textwrap.dedent(program), **simulator)


@pytest.mark.parametrize(
    "free_a_block",
    ["heap.alloc(8 * MiB, stream=full).free()", "cupy.free(cupy.allocate(8 * MiB, full.handle))"],
    ids=["stream's fence", "device's fence"],
)
def test_allocation_does_not_wait_for_another_streams_full_queue(simulator, free_a_block):
    program = f"""
        filling = fill_queue(latch)
        {free_a_block}
        first = heap.alloc(8 * MiB, stream=other)
        held = heap.stats().held_bytes
        latch.release()
        filling.result()
        heap.trim()
        print(held // MiB, heap.stats().held_bytes // MiB)
    """
    assert run(simulator, program) == "18 10"


def test_free_that_waits_for_room_lets_the_callback_run_and_free(simulator):
    program = """
        shared, spare = heap.alloc(64, stream=other), heap.alloc(64, stream=other)
        shared.used_on(full)

        def free_once_the_other_free_has_begun():
            while heap.stats().live_blocks == 3:
                pass
            spare.free()

        filling = fill_queue(free_once_the_other_free_has_begun)
        shared.free()
        filling.result()
        full.synchronize()
        print(heap.stats().live_blocks)
    """
    assert run(simulator, program) == "1"


def test_dropping_a_stream_does_not_wait_for_its_full_queue(simulator):
    program = """
        full.call(latch)
        for _ in range(1023):
            target.fill(0)
        del target, full
        latch.release()
        heap.trim()
        print(heap.stats().held_bytes)
    """
    assert run(simulator, program) == "0"


def test_growth_lets_other_threads_run_python(simulator):
    program = """
        driver = ctypes.CDLL("libcuda.so.1")
        driver.simulatedHoldNewPages(True)
        growing = in_thread(lambda: cupy.allocate(2 * MiB, 0))
        driver.simulatedWaitForHeldPage()  # To return from this call, this thread needs the GIL.
        print(growing.done())
        driver.simulatedHoldNewPages(False)
        print(growing.result() != 0)
    """
    assert run(simulator, program).split() == ["False", "True"]
