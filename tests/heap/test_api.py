"""The Python objects, on the host driver."""

import gc
import sys
import weakref

import numpy
import pytest

import gpuheap
from support import MiB
from support.processes import output_of, python


@pytest.fixture
def heap(host):
    return host.heap()


def test_buffer_is_freed_by_free_by_with_and_by_collection(heap):
    first, second = heap.alloc(1), heap.alloc(2)
    with heap.alloc(4):
        assert heap.stats().live_bytes == 7
    first.free()
    first.free()
    assert heap.stats().live_bytes == 2
    del second
    assert heap.stats().live_bytes == 0


def test_second_free_leaves_the_next_owner_of_the_address_alone(heap):
    old = heap.alloc(100)
    ptr = old.ptr
    old.free()
    new = heap.alloc(100)
    old.free()
    assert (new.ptr, heap.stats().live_blocks) == (ptr, 1)


def test_freed_buffer_refuses_use(heap):
    buffer = heap.alloc(100, name="weights")
    buffer.free()
    for use in lambda: buffer.ptr, lambda: buffer.used_on(None):
        with pytest.raises(gpuheap.InvalidArgumentError, match="freed"):
            use()
    assert repr(buffer) == "<gpuheap.Buffer 'weights' of 100 B (freed)>"


def test_closing_a_heap_invalidates_its_buffers_quietly():
    with gpuheap.Heap(driver="host") as heap:
        buffer = heap.alloc(MiB)
    heap.close()
    assert buffer.freed
    assert (heap.stats().held_bytes, heap.stats().peak_live_bytes) == (0, MiB)
    for use in lambda: buffer.ptr, lambda: heap.alloc(1), heap.trim, heap.stream:
        with pytest.raises(gpuheap.InvalidArgumentError, match="closed"):
            use()
    buffer.free()


def test_sizes_may_be_text_or_numpy_integers(heap):
    assert heap.alloc("1.5 MiB").nbytes == 3 * MiB // 2
    assert heap.alloc(numpy.int32(7), align="4KiB").ptr % 4096 == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"nbytes": 1.5}, "not the float"),
        ({"nbytes": None}, "not the NoneType"),
        ({"nbytes": True}, "not the bool"),
        ({"nbytes": 1, "stream": "main"}, "A stream is"),
        ({"nbytes": 1, "stream": -1}, "A stream is"),
        ({"nbytes": 1, "stream": 0xDEAD0000}, "names no stream"),
        ({"nbytes": 1, "name": 7}, "A name is text"),
    ],
)
def test_wrong_argument_is_named(heap, arguments, cause):
    with pytest.raises(gpuheap.InvalidArgumentError, match=cause):
        heap.alloc(**arguments)
    assert heap.stats().allocations == 0


@pytest.mark.parametrize(
    "arguments", [{"device": -1}, {"device": 1.0}, {"driver": "rocm"}, {"limit": "101%"}]
)
def test_wrong_heap_argument_is_refused(arguments):
    with pytest.raises(gpuheap.InvalidArgumentError):
        gpuheap.Heap(**{"driver": "host"} | arguments)


def test_stream_raises_what_its_function_raised_and_goes_on(heap):
    stream, ran = heap.stream(), []
    stream.call(lambda: 1 / 0)
    stream.call(lambda: ran.append(True))
    with pytest.raises(ZeroDivisionError):
        stream.synchronize()
    stream.synchronize()
    assert ran == [True]


def test_stream_in_a_cycle_through_a_failure_is_collected(host, heap):
    def fail_on_a_stream():
        stream = heap.stream()
        stream.call(lambda: stream.missing)
        host.synchronize(stream)
        return weakref.ref(stream)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "unraisablehook", lambda report: None)
        stream = fail_on_a_stream()
        gc.collect()
    assert stream() is None


def test_each_device_has_one_shared_heap_that_cannot_be_closed():
    program = """
        import gpuheap, pytest
        gpuheap.install(limit="8MiB")
        first, second = gpuheap.heap(), gpuheap.heap(device=1)
        assert first is gpuheap.heap(0) and (second.device, second.limit) == (1, 8 << 20)
        block = second.alloc("8MiB")
        block.used_on(first.stream())
        with pytest.raises(gpuheap.InvalidArgumentError, match="belongs to device 1"):
            first.alloc(1, stream=second.stream())
        with pytest.raises(gpuheap.InvalidArgumentError, match="cannot be closed"):
            first.close()
        with pytest.raises(gpuheap.Error, match="Stitching cannot be switched"):
            gpuheap.install(stitch=False)
        gpuheap.install(limit="16MiB")
        print(first.stats().held_bytes, block.device, second.limit >> 20)
    """
    assert output_of(program, GPUHEAP_DRIVER="host", GPUHEAP_HOST_DEVICES="2") == "0 1 16"


def test_without_a_gpu_the_default_is_host_and_cuda_names_the_cause():
    program = "import gpuheap; print(gpuheap.heap().driver); gpuheap.Heap(driver='cuda')"
    result = python(program, CUDA_VISIBLE_DEVICES="", GPUHEAP_DRIVER="")
    assert result.stdout == "host\n"
    assert "libcuda" in result.stderr or "CUDA_ERROR_NO_DEVICE" in result.stderr


@pytest.mark.parametrize(
    "variable", ["GPUHEAP_DRIVER", "GPUHEAP_LIMIT", "GPUHEAP_STITCH", "GPUHEAP_HOST_DEVICES"]
)
def test_wrong_variable_is_named(variable):
    variables = {"GPUHEAP_DRIVER": "host", variable: "lots"}
    result = python("import gpuheap; gpuheap.heap()", **variables)
    assert f"InvalidArgumentError: {variable}" in result.stderr


def test_import_and_install_load_no_library_and_no_driver():
    program = """
        import sys, gpuheap
        gpuheap.install()
        heavy = {"torch", "numpy", "rich", "typer"} & set(sys.modules)
        print(sorted(heavy), "libcuda" in open("/proc/self/maps").read())
    """
    assert output_of(program) == "[] False"
