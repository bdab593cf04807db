"""What holds for views on both drivers, and NumPy as their consumer on the host."""

import ctypes
import gc

import numpy
import pytest

from gpuheap import InvalidArgumentError
from support import KiB, MiB
from support.devices import in_thread
from support.processes import eventually, output_of

CONSUMERS = pytest.mark.parametrize("consume", [numpy.asarray, numpy.from_dlpack])


def capsule_name(capsule):
    get_name = ctypes.pythonapi.PyCapsule_GetName
    get_name.restype, get_name.argtypes = ctypes.c_char_p, [ctypes.py_object]
    return get_name(capsule)


@CONSUMERS
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "f4", complex])
def test_array_shares_the_buffers_memory(host, consume, dtype):
    values = numpy.arange(12).astype(dtype).reshape(3, 4)
    buffer = host.heap().alloc(values.nbytes)
    buffer.upload(values)
    shared = consume(buffer.view(dtype, (3, -1)))
    assert (shared.ctypes.data, shared.dtype) == (buffer.ptr, values.dtype)
    assert numpy.array_equal(shared, values)
    shared[2, 3] = 0
    assert buffer.download(values)[2, 3] == 0


@CONSUMERS
def test_array_of_a_pitched_buffer_is_strided(host, consume):
    values, buffer = numpy.arange(15, dtype="f4").reshape(5, 3), host.heap().alloc_pitched(12, 5)
    buffer.upload(values)
    assert numpy.array_equal(consume(buffer.view("float32", (5, 3))), values)
    assert numpy.array_equal(consume(buffer[1:, 4:].view("float32")), values[1:, 1:])


@CONSUMERS
def test_scalars_and_empty_arrays(host, consume):
    heap = host.heap()
    assert consume(heap.alloc(8).view("float64", ())).shape == ()
    assert consume(heap.alloc(0).view("float64", (0, 3))).shape == (0, 3)


@CONSUMERS
def test_numpy_waits_for_the_buffers_stream(host, consume):
    heap = host.heap()
    stream = heap.stream()
    buffer, latch = heap.alloc(KiB, stream), host.latch(stream)
    buffer.fill(7)
    reading = in_thread(lambda: consume(buffer.view()).copy())
    with pytest.raises(TimeoutError):
        reading.result(timeout=0.05)
    latch.release()
    assert (reading.result() == 7).all()


def test_stream_function_takes_a_view_without_waiting_for_itself(host):
    heap = host.heap()
    stream = heap.stream()
    buffer = heap.alloc(8, stream)
    stream.call(lambda: numpy.asarray(buffer.view()).fill(4))
    assert buffer.download().tolist() == [4] * 8
    stream.synchronize()


@CONSUMERS
def test_array_keeps_the_block_after_free_and_the_memory_after_close(host, consume):
    heap = host.heap()
    buffer = heap.alloc(MiB)
    buffer.fill(1)
    shared = consume(buffer.view())
    buffer.free()
    heap.alloc(MiB).fill(2)
    assert heap.stats().live_bytes == MiB
    heap.close()
    assert heap.closed
    with pytest.raises(InvalidArgumentError, match="closed"):
        heap.alloc(1)
    assert (shared == 1).all()
    del shared
    eventually(lambda: heap.stats().held_bytes == 0)


def test_close_waits_for_work_on_a_view_that_is_dropped_meanwhile(host):
    def refuses_calls():
        try:
            heap.alloc(0)
        except InvalidArgumentError:
            return True
        return False

    heap = host.heap()
    stream = heap.stream()
    buffer = heap.alloc(MiB, stream)
    view, first = buffer.view(), host.latch(stream)
    closing = in_thread(heap.close)
    eventually(refuses_calls)
    second = host.latch(stream)
    host.fill_at(view.ptr, MiB, 1, stream)
    del view
    first.release()
    with pytest.raises(TimeoutError):
        closing.result(timeout=0.05)
    second.release()
    closing.result()


def test_view_and_unused_capsule_keep_the_block(heap):
    view = heap.alloc(KiB).view()
    capsule = view.__dlpack__()
    del view
    gc.collect()
    assert heap.stats().live_bytes == KiB
    del capsule
    assert heap.stats().live_bytes == 0


def test_capsule_is_versioned_only_for_those_who_ask(device, heap):
    view = heap.alloc(KiB).view()
    names = [capsule_name(view.__dlpack__(max_version=v)) for v in (None, (0, 8), (1, 0), (9, 0))]
    assert names == [b"dltensor"] * 2 + [b"dltensor_versioned"] * 2
    assert view.__dlpack_device__() == ((2, 0) if device.name == "cuda" else (1, 0))
    assert hasattr(view, "__cuda_array_interface__") == (device.name == "cuda")
    assert hasattr(view, "__array_interface__") == (device.name == "host")


def test_consumers_stream_follows_the_buffers_and_keeps_the_block(device, heap):
    own, consumer = heap.stream(), heap.stream()
    buffer, latch = heap.alloc(MiB, own), device.latch(own)
    buffer.view().__dlpack__(stream=consumer.handle)
    assert not consumer.record().done
    latch.release()
    consumer.synchronize()
    latch, address = device.latch(consumer), buffer.ptr
    buffer.free()
    assert heap.alloc(MiB, own).ptr != address
    latch.release()


def test_consumer_that_names_no_stream_is_not_ordered_and_may_be_on_any(device, heap):
    own, consumer = heap.stream(), heap.stream()
    buffer, latch = heap.alloc(MiB, own), device.latch(consumer)
    address = buffer.ptr
    buffer.view().__dlpack__(stream=-1)
    buffer.free()
    assert heap.alloc(MiB, own).ptr != address
    latch.release()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda b: b.view("float32", 7), "takes 28 bytes, and the buffer has 26"),
        (lambda b: b.view("float32"), "26 bytes do not divide"),
        (lambda b: b.view("int8", (-1, -1)), "negative"),
        (lambda b: b.view("int8", (-2, -3)), "negative"),
        (lambda b: b.view("int8", (2**63, 2**63)), "takes"),
        (lambda b: b.view("int8", (0, 2**64)), "takes"),
        (lambda b: b.view("int8", (1,) * 200), "at most 64 axes"),
        (lambda b: b.view("int8", 2.0), "A shape is"),
        (lambda b: b.view("float33"), "cannot have the type"),
        (lambda b: b.view(object), "cannot have the type"),
        (lambda b: b.view(">i2"), "byte order"),
        (lambda b: b.view(None), "cannot have the type"),
        (lambda b: b[1:5].view("int32"), "multiple of 4"),
        (lambda b: b.view().__dlpack__(stream=0), "forbids stream 0"),
    ],
)
def test_wrong_view_is_refused(heap, call, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        call(heap.alloc(26))


def test_dlpack_refuses_to_copy(heap):
    view = heap.alloc(8).view()
    for options in {"copy": True}, {"dl_device": (2, 5)}:
        with pytest.raises(BufferError, match="never copied"):
            view.__dlpack__(**options)


def test_arrays_may_outlive_the_interpreter():
    program = """
        import numpy, gpuheap
        with gpuheap.Heap(driver="host") as heap:
            kept = numpy.from_dlpack(heap.alloc(8).view()), numpy.asarray(heap.alloc(8).view())
        pinned = numpy.frombuffer(gpuheap.alloc_pinned(8, driver="host"))
        print("done")
    """
    assert output_of(program) == "done"
