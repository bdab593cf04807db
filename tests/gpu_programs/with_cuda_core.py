import ctypes
import sys
import threading

from cuda.core import Device, DeviceMemoryResource, LegacyPinnedMemoryResource
from cuda.core._utils.cuda_utils import CUDAError

MiB = 1 << 20


def first_byte(buffer, stream):
    on_host = LegacyPinnedMemoryResource().allocate(buffer.size)
    buffer.copy_to(on_host, stream=stream)
    stream.sync()
    return ctypes.string_at(int(on_host.handle), 1)[0]


def buffers():
    seen = []

    def work():
        device = Device()
        device.set_current()
        for stream in device.default_stream, device.create_stream():
            buffer = device.allocate(3 * MiB, stream=stream)
            buffer.fill(9, stream=stream)
            twin = buffer.copy_to(stream=stream)
            buffer.close(stream)
            seen.append([first_byte(twin, stream), twin.size, twin.device_id])

    work()
    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    if "gpuheap" in sys.modules:
        assert sys.modules["gpuheap"].heap().stats().libraries["cuda.core"][::2] == (0, 8)
    return seen


def runs_out():
    device = Device()
    device.set_current()
    try:
        device.allocate(1 << 40, stream=device.default_stream)
    except CUDAError as error:
        smaller = device.allocate(MiB, stream=device.default_stream)
        return "CUDA_ERROR_OUT_OF_MEMORY" in str(error), smaller.size
    return None


def frees_on_another_stream():
    """The device is far behind, but events order the reuse, so the loop stays small."""
    from gpu_programs.common import heap, stall, torch

    device = Device()
    device.set_current()
    maker, user = device.create_stream(), device.create_stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(user.handle))):
        stall(1)
    for _ in range(50):
        buffer = device.allocate(64 * MiB, stream=maker)
        user.wait(maker)
        buffer.fill(9, stream=user)
        buffer.close(user)
        maker.wait(user)
    held = DeviceMemoryResource(device).attributes.reserved_mem_high
    held = max(held, heap().stats().peak_held_bytes if heap() else 0)
    user.sync()
    return held <= 256 * MiB


def gives_way_after_a_node_was_set():
    """The limit leaves room for only one of the two blocks."""
    from cuda.bindings import driver
    from gpu_programs.common import raw

    device = Device()
    device.set_current()
    buffer = device.allocate(600 * MiB, stream=device.default_stream)
    node = driver.CUDA_MEMSET_NODE_PARAMS()
    node.dst, node.elementSize, node.width, node.height = int(buffer.handle), 1, 1, 1
    _, graph = driver.cuGraphCreate(0)
    added, _ = driver.cuGraphAddMemsetNode(graph, None, 0, node, driver.cuCtxGetCurrent()[1])
    driver.cuGraphDestroy(graph)
    buffer.close()
    return int(added), raw(600 * MiB).nbytes // MiB
