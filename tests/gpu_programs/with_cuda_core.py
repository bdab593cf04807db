import ctypes
import sys
import threading

from cuda.core import Device, LegacyPinnedMemoryResource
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
