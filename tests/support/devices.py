"""Reading, writing, stalling and capturing on either driver, without going through a heap."""

import contextlib
import ctypes
import os
import threading

import gpuheap
from gpuheap import _core
from gpuheap._base.stats import from_native

PATIENCE = 30  # Seconds until a wait that should have ended fails the test.


def handle_of(stream):
    return getattr(stream, "handle", stream) or 0


def in_thread(function):
    """Start `function` and return its future."""
    from concurrent.futures import ThreadPoolExecutor  # Most programs would import it in vain.

    executor = ThreadPoolExecutor(1)
    future = executor.submit(function)
    executor.shutdown(wait=False)
    return future


def wait_unseen(stream):
    """The stream's work is then done, and the checker has heard of no wait."""
    _core.open_driver(os.environ["GPUHEAP_DRIVER"], 0).synchronize(stream.handle)


class Latch:
    """Work that holds a stream until the test releases it."""

    def __init__(self):
        self._released = threading.Event()
        self.timed_out = False

    def __call__(self):
        self.timed_out = not self._released.wait(PATIENCE)

    def release(self):
        self._released.set()


class Device:
    def __init__(self, name):
        self.name = name
        self.driver = _core.open_driver(name, 0)
        self._failures = []
        self._latches = []
        self._heaps = []
        self._capturing = {}

    def heap(self, **options):
        self._heaps.append(gpuheap.Heap(driver=self.name, **options))
        return self._heaps[-1]

    def call(self, stream, function):
        self.driver.call(handle_of(stream), function, self._failures)

    def latch(self, stream):
        self._latches.append(Latch())
        self.call(stream, self._latches[-1])
        return self._latches[-1]

    def synchronize(self, *streams):
        for stream in streams or [None]:
            self.driver.synchronize(handle_of(stream))

    def fill(self, buffer, value, stream=None):
        self.fill_at(buffer.ptr, buffer.nbytes, value, stream)

    def holds(self, buffer, value):
        return self.read(buffer.ptr, buffer.nbytes) == bytes([value]) * buffer.nbytes

    def begin_capture(self, stream):
        self._begin_capture(handle_of(stream))
        self._capturing[handle_of(stream)] = stream

    def end_capture(self, stream):
        """Return a function that destroys the graph. Raise if the capture was invalidated."""
        del self._capturing[handle_of(stream)]
        return self._end_capture(handle_of(stream))

    def finish(self):
        for stream in list(self._capturing.values()):  # Left open by a test that failed.
            with contextlib.suppress(AssertionError, gpuheap.Error):
                self.end_capture(stream)()
        for latch in self._latches:
            latch.release()
        for heap in self._heaps:
            if not heap.closed:
                heap.validate()
                heap.close()
        assert not any(latch.timed_out for latch in self._latches), "a call waited for a latch"
        assert not self._failures


class HostDevice(Device):
    def __init__(self):
        super().__init__("host")

    def fill_at(self, ptr, nbytes, value, stream=None):
        self.call(stream, lambda: ctypes.memset(ptr, value, nbytes))

    def copy(self, to, source, nbytes, stream):
        self.call(stream, lambda: ctypes.memmove(to, source, nbytes))

    def read(self, ptr, nbytes):
        return ctypes.string_at(ptr, nbytes)

    def _begin_capture(self, handle):
        self.driver.begin_capture(handle)

    def _end_capture(self, handle):
        return [self.driver.end_capture(handle)].clear


class CudaDevice(Device):
    def __init__(self):
        super().__init__("cuda")
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._context = ctypes.c_void_p()
        assert self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), 0) == 0

    def _run(self, name, *arguments):
        assert self._cuda.cuCtxPushCurrent_v2(self._context) == 0
        wide = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]
        result = getattr(self._cuda, name)(*wide)
        self._cuda.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
        assert result == 0, f"{name} failed with {result}"

    def fill_at(self, ptr, nbytes, value, stream=None):
        self._run("cuMemsetD8Async", ptr, value, nbytes, handle_of(stream))

    def copy(self, to, source, nbytes, stream):
        self._run("cuMemcpyDtoDAsync_v2", to, source, nbytes, handle_of(stream))

    def read(self, ptr, nbytes):
        out = ctypes.create_string_buffer(nbytes)
        self._run("cuMemcpyDtoH_v2", out, ptr, nbytes)
        return out.raw

    def _begin_capture(self, handle):
        strictest_mode = 0  # CU_STREAM_CAPTURE_MODE_GLOBAL
        self._run("cuStreamBeginCapture_v2", handle, strictest_mode)

    def _end_capture(self, handle):
        graph = ctypes.c_void_p()
        self._run("cuStreamEndCapture", handle, ctypes.byref(graph))
        return lambda: self._run("cuGraphDestroy", graph)


def staging_stats(device):
    return from_native(_core.staging_stats(device.name))
