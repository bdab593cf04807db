"""The checker among CUDA's streams: PyTorch's rules for them, and queues that stall or fill up."""

import textwrap

import pytest

from support.checking import check_source

START = """
import ctypes, gpuheap
from support.cuda_calls import cuda, made_by
from support.devices import Latch
from support.launches import CudaLaunches
from support.pooled_block import PooledBlock

heap, kernels = gpuheap.heap(), CudaLaunches()
main, side = 0, made_by("cuStreamCreate", 1)
synchronize = cuda("cuCtxSynchronize")

def wait(stream, other):
    event = made_by("cuEventCreate", 0)
    cuda("cuEventRecord", event, other)()
    cuda("cuStreamWaitEvent", stream, event, 0)()

def write(block, stream):
    kernels.write(block.ptr, 0, 64, stream)()
"""


def run(environment, source, *options):
    checked = check_source(START + textwrap.dedent(source), *options, **environment)
    assert checked.returncode == bool(checked.kinds), checked.stderr
    return checked


@pytest.mark.parametrize(
    ("afterwards", "kinds"),
    [
        ("write(PooledBlock(64, main), main)", ["stream-race"]),
        ("write(older, main); write(PooledBlock(64, main), main)", ["stream-race"]),
        ("pass", []),
        ("synchronize(); write(PooledBlock(64, main), main)", []),
        ("write(older, main); wait(main, side); write(PooledBlock(64, main), main)", []),
        ("write(PooledBlock(64, main), side)", []),
    ],
)
def test_pytorch_may_wait_after_a_free_until_the_memory_could_be_reused(
    checked_cuda, afterwards, kinds
):
    program = f"""
        older, block = PooledBlock(64, main), PooledBlock(64, main)
        write(block, side)
        block.free()
        {afterwards}
    """
    assert run(checked_cuda, program).kinds == kinds


def test_stream_with_no_work_yet_is_not_taken_to_follow_the_default_one(checked_cuda):
    program = """
        source, copy, latch = PooledBlock(4096, main), heap.alloc(4096), Latch()
        unused = PooledBlock(64, side)
        cuda("cuMemsetD8Async", source.ptr, 7, 4096, main)()
        synchronize()
        hold = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: latch())
        cuda("cuLaunchHostFunc", main, hold, None)()
        cuda("cuMemcpyAsync", copy.ptr, source.ptr, 4096, main)()
        source.free()
        unused.free()
        kernels.mark_used([], [source.ptr + 512], side)()
        cuda("cuStreamSynchronize", side)()
        latch.release()
        assert (copy.download() == 7).all() and not latch.timed_out
    """
    assert run(checked_cuda, program).kinds == []


def test_end_of_an_unchecked_block_is_not_taken_for_a_freed_one(checked_cuda):
    program = """
        first, second = heap.alloc(2 << 20), heap.alloc(2 << 20)
        boundary = second.ptr
        del first, second
        heap.trim()
        cuda("cuStreamBeginCapture_v2", side, 2)()
        unchecked = heap.alloc((2 << 20) + 1536, stream=side)
        cuda("cuStreamEndCapture", side, ctypes.byref(ctypes.c_void_p()))()
        assert unchecked.ptr + unchecked.nbytes == boundary
        kernels.write(boundary, -16, 16, side)()
        synchronize()
    """
    assert run(checked_cuda, program).kinds == []


def test_allocation_does_not_outwait_a_stream_that_shares_its_hardware_queue(checked_cuda):
    program = """
        stream, latch = heap.stream(), Latch()
        heap.alloc(64, stream=stream).fill(0)
        stream.call(latch)
        blocks = [heap.alloc(64 << 10, stream=stream) for _ in range(20)]
        for block in blocks:
            block.fill(7)
        latch.release()
        assert all((block.download() == 7).all() for block in blocks) and not latch.timed_out
        del block, blocks
        heap.trim()
        heap.validate()
        assert heap.stats().held_bytes == 0
    """
    assert run(checked_cuda | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, program).kinds == []


# With the checker's own work for the launches, that is more than the queue takes.
ALMOST_FULL = "[block.fill(0) for _ in range({})], [write(block, stream) for _ in range(20)]"


# Only the simulator can tell when a queue is full.
@pytest.mark.parametrize(
    ("option", "filling"),
    [
        ("--precise", ALMOST_FULL.format(990)),
        ("--precise", ALMOST_FULL.format(991)),
        ("", "[block.fill(0) for _ in range(1023)], [heap.alloc(64).ptr for _ in range(99)]"),
    ],
    ids=["launches", "launches after a fill", "allocations"],
)
def test_function_at_the_head_of_a_full_queue_can_run_and_free(simulator, option, filling):
    program = f"""
        import faulthandler
        faulthandler.dump_traceback_later(30, exit=True)
        stream = heap.stream()
        block, spare = heap.alloc(64, stream=stream), heap.alloc(64, stream=stream)
        gpuheap.verify()
        stream.call(lambda: (ctypes.CDLL("libcuda.so.1").simulatedWaitForFullQueue(), spare.free()))
        {filling}
        stream.synchronize()
        print(heap.stats().live_blocks)
    """
    checked = run(simulator, program, *option.split())
    assert (checked.stdout.strip(), checked.kinds) == ("1", [])


def routine(mib=17, blocks=40):
    return f"""
        stream, size = heap.stream(), {mib} << 20
        for turn in range({blocks}):
            block = heap.alloc(size + turn * 100, stream=stream)
            middle = block.ptr + size // 2
            if turn == {blocks - 1}:
                break
            kernels.write(middle, 0, 64, stream)()
            kernels.write(block.ptr, block.nbytes - 64, 64, stream)()
            block.free()
        gpuheap.verify()
"""


@pytest.mark.parametrize(
    ("ending", "kinds"),
    [
        ("kernels.write(block.ptr, size // 2, size // 2 + 3900, stream)(); block.download()", []),
        ("kernels.write(block.ptr, block.nbytes, 1, stream)()", ["out-of-bounds"]),
        ("block.free(); kernels.write(middle, 0, 1, stream)()", ["use-after-free"]),
    ],
    ids=["correct", "overrun", "write after free"],
)
def test_large_blocks_of_a_long_loop_are_still_checked(checked_cuda, ending, kinds):
    checked = run(checked_cuda, f"{routine()}        {ending}")
    assert (checked.kinds, checked.result["complete"]) == (kinds, True), checked.stderr


@pytest.mark.parametrize(
    ("option", "mib", "blocks", "poisoned"),
    [("", 17, 40, False), ("--precise", 17, 40, True), ("", 17, 18, True), ("", 128, 18, False)],
)
def test_only_precise_poisons_all_of_them(checked_cuda, option, mib, blocks, poisoned):
    ending = """
        block.free()
        gpuheap.verify()
        left = ctypes.create_string_buffer(2)
        gpuheap._core.stop_watching()
        cuda("cuMemcpyDtoH_v2", left, middle, 2)()
        print(left.raw == bytes.fromhex("FB7F"))
    """
    program = f"{routine(mib, blocks)}        kernels.write(middle, 0, 64, stream)(){ending}"
    assert run(checked_cuda, program, *option.split()).stdout == f"{poisoned}\n"


def test_spare_that_serves_another_size_has_its_red_zone_at_the_new_end(checked_cuda):
    program = """
        first = heap.alloc(30_000)
        address = first.ptr
        first.fill(0)
        first.free()
        for _ in range(3):  # They push it out of the quarantine.
            heap.alloc(17 << 20).fill(0)
            gpuheap.verify()
        second = heap.alloc(29_900)
        assert second.ptr == address
        kernels.write(address, 0, 29_901, main)()
        heap.validate()
    """
    (finding,) = run(checked_cuda, program).findings
    assert (finding["nbytes"], finding["offset"]) == (29_900, 29_900)
