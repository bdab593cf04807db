"""Captures that a library begins on a stream which the heap has never been told of."""

import types

import pytest

import gpuheap
from gpuheap import _core
from gpuheap._adapters import captures
from support import MiB
from support.processes import eventually, output_of


def test_memory_changes_streams_only_after_an_announced_capture(device, heap):
    cupy = _core.LibraryHeap(heap, "cupy")
    captured, first, second = (device.driver.create_stream() for _ in range(3))
    with captures.announced(device.driver, captured):
        device.begin_capture(captured)
    cupy.free(old := cupy.allocate(8 * MiB, first))
    assert cupy.allocate(8 * MiB, second) != old
    device.end_capture(captured)()
    eventually(lambda: heap.trim() or heap.stats().held_bytes == 8 * MiB)


def test_block_from_before_a_capture_stays_mapped_while_the_graph_lives(device, heap):
    cupy, captured = _core.LibraryHeap(heap, "cupy"), device.driver.create_stream()
    older = cupy.allocate(8 * MiB, 0)
    with captures.announced(device.driver, captured):
        device.begin_capture(captured)
    destroy_graph = device.end_capture(captured)
    younger = cupy.allocate(16 * MiB, 0)
    for block in older, younger:
        cupy.free(block)
    heap.trim()
    assert heap.stats().held_bytes == 8 * MiB
    destroy_graph()
    eventually(lambda: heap.trim() or heap.stats().held_bytes == 0)


def test_capture_that_fails_to_begin_leaves_nothing_behind(device):
    with pytest.raises(KeyError), captures.announced(device.driver, 2):
        raise KeyError
    assert not device.driver.may_be_capturing()


def test_capture_that_was_invalidated_leaves_nothing_behind(host):
    stream = host.driver.create_stream()
    with captures.announced(host.driver, stream):
        host.begin_capture(stream)
    host.driver.fence_device()
    with pytest.raises(gpuheap.Error, match="invalidated"):
        host.end_capture(stream)
    assert not host.driver.may_be_capturing()


BESIDE_A_CAPTURE = """
    import sys, types
    {before}
    import gpuheap
    from gpuheap import _core
    from support.cuda_calls import cuda, made_by
    gpuheap.install()
    from cuda.bindings import driver
    torch = _core.LibraryHeap(gpuheap.heap(), "torch")
    cuda("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))()
    captured, first, second = (made_by("cuStreamCreate", 1) for _ in range(3))
    {begin}
    for stream in first, second:
        torch.free(torch.allocate(8 << 20, stream, lasting=True))
    print(driver.cuStreamEndCapture(captured)[0].name)
"""
THROUGH_BINDINGS = "driver.cuStreamBeginCapture(captured, driver.CUstreamCaptureMode(0))"


@pytest.mark.parametrize(
    ("before", "begin"),
    [
        ("", THROUGH_BINDINGS),
        ("import cuda.bindings.driver", THROUGH_BINDINGS),
        (
            "sys.modules['warp'] = types.ModuleType('warp')",
            "cuda('cuStreamBeginCapture_v2', captured, 0)()",
        ),
    ],
    ids=["bindings", "bindings imported first", "a library that captures natively"],
)
def test_allocations_leave_the_capture_valid(checked_cuda, before, begin):
    program = BESIDE_A_CAPTURE.format(before=before, begin=begin)
    assert output_of(program, **checked_cuda) == "CUDA_SUCCESS"


def test_wrapper_leaves_wrong_arguments_to_the_library():
    def begin(stream, mode):
        raise LookupError(stream, mode)

    library = types.SimpleNamespace(cuStreamBeginCapture=begin)
    captures._hook_bindings(library)
    assert library.cuStreamBeginCapture is not begin
    with pytest.raises(LookupError, match="no stream"):
        library.cuStreamBeginCapture("no stream", mode=1)


@pytest.mark.parametrize(
    "call", ["cuGraphAddKernelNode", "cudaGraphAddNode", "cudaGraphExecMemcpyNodeSetParams1D"]
)
def test_block_that_was_live_when_a_node_was_set_stays_with_its_library(checked_cuda, call):
    program = f"""
        import types, gpuheap
        from gpuheap import _core
        from gpuheap._adapters import captures
        bindings = types.SimpleNamespace({call}=lambda: None)
        captures._hook_bindings(bindings)
        heap = gpuheap.heap()
        cupy = _core.LibraryHeap(heap, "cupy")
        older = cupy.allocate(16 << 20, 0)
        bindings.{call}()
        cupy.free(cupy.allocate(32 << 20, 0))
        cupy.free(older)
        _core.LibraryHeap(heap, "torch").empty_cache()
        heap.trim()
        print(heap.stats().held_bytes >> 20)
        cupy.empty_cache()
        print(heap.stats().held_bytes >> 20)
    """
    assert output_of(program, **checked_cuda).split() == ["16", "0"]


@pytest.mark.parametrize(
    "begin", [THROUGH_BINDINGS, "cuda('cuStreamBeginCapture_v2', captured, 0)()"]
)
def test_libraries_go_on_allocating_in_an_invalidated_capture(checked_cuda, begin):
    allocations = """
    driver.cuStreamSynchronize(captured)
    cupy = _core.LibraryHeap(gpuheap.heap(), "cupy")
    for library, lasting in [(cupy, False), (cupy, False), (torch, True)]:
        library.free(library.allocate(8 << 20, captured, lasting))
    """
    program = BESIDE_A_CAPTURE.format(before="", begin=begin + allocations)
    assert output_of(program, **checked_cuda) == "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"
