"""The heap inside a graph capture that no library announced."""

import pytest

import gpuheap
from support import MiB
from support.processes import eventually


@pytest.fixture(params=["object", "handle"])
def stream(request, device, heap):
    return heap.stream() if request.param == "object" else device.driver.create_stream()


def held_after_trim(heap):
    heap.trim()
    return heap.stats().held_bytes


def begin_capture_beside_a_stranded_block(device, heap, stream):
    """Leave 8 MiB that only a fence over the device brings back."""
    gone = device.driver.create_stream()
    block = heap.alloc(8 * MiB, stream=gone)
    device.begin_capture(stream)
    # Not earlier: after any test's pause the hooks announce captures, and the heap fences first.
    block.free()
    device.driver.destroy_stream(gone)


@pytest.mark.parametrize("size", [512, 8 * MiB])
def test_block_of_a_capture_is_reserved_until_its_graph_dies(device, heap, stream, size):
    device.begin_capture(stream)
    with heap.alloc(size, stream=stream) as temporary:
        reserved = temporary.ptr
    destroy_graph = device.end_capture(stream)

    others = [heap.alloc(size, stream=lane) for lane in (stream, None) for _ in range(40)]
    assert reserved not in [other.ptr for other in others]
    del others
    assert held_after_trim(heap) > 0
    destroy_graph()
    eventually(lambda: held_after_trim(heap) == 0)


@pytest.mark.parametrize("relation", ["own stream", "used_on"])
def test_block_freed_during_a_capture_is_reserved_too(device, heap, relation):
    stream = heap.stream()
    block = heap.alloc(8 * MiB, stream=stream if relation == "own stream" else None)
    device.begin_capture(stream)
    block.used_on(stream)
    block.free()
    destroy_graph = device.end_capture(stream)
    assert held_after_trim(heap) == 8 * MiB
    destroy_graph()
    eventually(lambda: held_after_trim(heap) == 0)


@pytest.mark.parametrize("stitch", [True, False])
def test_growth_pressure_and_trimming_leave_a_capture_valid(device, stitch):
    heap = device.heap(limit=64 * MiB, stitch=stitch)
    stream = device.driver.create_stream()

    begin_capture_beside_a_stranded_block(device, heap, stream)
    inside = heap.alloc(8 * MiB, stream=stream)
    heap.alloc(16 * MiB).free()
    heap.trim()
    with pytest.raises(gpuheap.OutOfMemoryError):
        heap.alloc(56 * MiB)
    with pytest.raises(gpuheap.Error, match="captures a graph"):
        heap.close()
    device.end_capture(stream)()

    device.driver.destroy_stream(stream)
    assert held_after_trim(heap) == inside.nbytes


def test_heap_leaves_alone_a_capture_that_only_another_heap_has_seen(device, heap, stream):
    other = device.heap()
    begin_capture_beside_a_stranded_block(device, other, stream)
    heap.alloc(MiB, stream=stream).free()
    assert held_after_trim(other) == 8 * MiB
    device.end_capture(stream)()
    assert held_after_trim(other) == 0


def test_graph_keeps_its_blocks_when_their_heap_is_collected(device):
    owner = gpuheap.Heap(driver=device.name)
    stream = owner.stream()
    device.begin_capture(stream)
    ptr = owner.alloc(MiB, stream=stream).ptr
    destroy_graph = device.end_capture(stream)
    del owner
    device.fill_at(ptr, 1, 3, stream)
    stream.synchronize()
    assert device.read(ptr, 1) == b"\3"
    destroy_graph()
