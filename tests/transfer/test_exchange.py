"""Buffers with the arrays, streams and events of other libraries, which keep their own pools."""

import gc
import subprocess
import weakref
from pathlib import Path

import numpy
import pytest

import gpuheap
from support import KiB, MiB
from support.compilers import build_with_cmake
from support.devices import CudaDevice

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    device = CudaDevice()
    yield device
    device.finish()


def from_torch():
    import torch

    stream, event = torch.cuda.Stream(), torch.cuda.Event()
    return stream, stream.cuda_stream, lambda: event.record(stream) or event


def from_torch_accelerator():
    import torch

    stream = torch.Stream("cuda")
    same = torch.cuda.Stream(stream_id=stream.stream_id, device_index=0, device_type=1)
    return stream, same.cuda_stream, stream.record_event


def from_cupy():
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)
    return stream, stream.ptr, stream.record


def from_numba():
    from numba import cuda

    stream, event = cuda.stream(), cuda.event()
    return stream, stream.__cuda_stream__()[1], lambda: event.record(stream) or event


def from_cuda_core():
    from cuda.core import Device

    Device().set_current()
    stream = Device().create_stream()
    return stream, int(stream.handle), stream.record


@pytest.mark.parametrize(
    "library", [from_torch, from_torch_accelerator, from_cupy, from_numba, from_cuda_core]
)
def test_streams_and_events_of_each_library_order_the_work(device, heap, library):
    (stream, handle, record), own, events = library(), heap.stream(), []
    first, second = heap.alloc(KiB, stream), heap.alloc(KiB, own)
    record()  # Whatever that sets up the first time happens before the latch.
    latch = device.latch(handle)
    with gpuheap.subscribe(events.append):
        first.fill(1)
        second.fill(2, record())
    assert [event.stream for event in events if event.kind == "fill"] == [handle, own.handle]
    assert not own.record().done
    latch.release()
    assert (first.download()[0], second.download()[0]) == (1, 2)


def test_event_that_was_never_recorded_holds_nothing_back(heap):
    import torch

    buffer = heap.alloc(1)
    buffer.fill(3, torch.cuda.Event())
    assert buffer.download()[0] == 3


def consumers():
    import cupy
    import torch
    from numba import cuda

    return {
        "torch, DLPack": torch.from_dlpack,
        "torch, array interface": lambda view: torch.as_tensor(view, device="cuda"),
        "cupy, DLPack": cupy.from_dlpack,
        "cupy, array interface": cupy.asarray,
        "numba": cuda.as_cuda_array,
    }


@pytest.mark.parametrize("pitched", [False, True])
def test_each_library_shares_the_memory_of_a_view_and_keeps_it(device, heap, pitched):
    import cupy

    values = numpy.arange(15, dtype="float32").reshape(5, 3)
    for name, consume in consumers().items():
        buffer = heap.alloc_pitched(12, 5) if pitched else heap.alloc(60)
        buffer.upload(values)
        theirs = consume(buffer.view("float32", (5, 3)))
        assert theirs.__cuda_array_interface__["data"] == (buffer.ptr, False), name
        cupy.asarray(theirs)[...] *= 2
        assert numpy.array_equal(buffer.download(values.copy()), 2 * values), name
        buffer.free()
        assert heap.stats().live_blocks == 1, name
        del theirs
        gc.collect()
        assert heap.stats().live_blocks == 0, name


def test_consumer_on_its_own_stream_sees_the_work_of_the_buffers(device, heap):
    import torch

    own, theirs = heap.stream(), torch.cuda.Stream()
    buffer = heap.alloc(MiB, own)
    buffer.fill(0)
    with torch.cuda.stream(theirs):
        result = torch.from_dlpack(buffer.view()).clone()
        latch = device.latch(own)
        buffer.fill(7)
        result.copy_(torch.from_dlpack(buffer.view()))
        assert not theirs.query()
        latch.release()
        assert bool((result == 7).all())


def test_array_interface_names_the_buffers_stream_and_numpy_is_refused(heap):
    import torch

    own = heap.stream()
    assert heap.alloc(8).view().__cuda_array_interface__["stream"] == 1
    assert heap.alloc(8, own).view().__cuda_array_interface__["stream"] == own.handle
    assert torch.from_dlpack(heap.alloc(8).view(torch.bfloat16)).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="download"):
        numpy.asarray(heap.alloc(8).view())


def test_our_pinned_memory_is_pinned_for_pytorch_and_theirs_outlives_its_upload(device, heap):
    import torch

    torch.cuda.init()  # Until then nothing is pinned to PyTorch.
    assert torch.frombuffer(gpuheap.alloc_pinned(KiB, driver="cuda"), dtype=torch.uint8).is_pinned()
    stream = heap.stream()
    source = torch.ones(MiB, dtype=torch.uint8).pin_memory().numpy()
    buffer, alive, latch = heap.alloc(MiB, stream), weakref.ref(source), device.latch(stream)
    buffer.upload(source)
    del source
    assert alive() is not None
    latch.release()
    assert buffer.download().all()
    assert alive() is None


def test_captured_fills_and_copies_are_replayed(heap):
    import cupy

    stream, memory = cupy.cuda.Stream(non_blocking=True), gpuheap.alloc_pinned(4, driver="cuda")
    first, second = heap.alloc(8, stream), heap.alloc(8, stream)
    stream.begin_capture()
    first.fill(1)
    first[4:].upload(memory)
    second.copy_from(first)
    graph = stream.end_capture()
    for text in b"abcd", b"wxyz":
        memoryview(memory)[:] = text
        graph.launch(stream)
        assert second.download().tobytes() == b"\1" * 4 + text


def test_plain_cuda_program_links_in_one_line(tmp_path):
    build_with_cmake(Path(__file__).with_name("cuda_program"), tmp_path)
    result = subprocess.run(tmp_path / "program", capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "done\n", "")
