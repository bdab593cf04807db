"""After an error that CUDA never recovers from, on the simulated driver."""

import json

import pytest

from support.processes import output_of
from support.recordings import rows_of

ILLEGAL_ADDRESS = 700
KERNEL_FAULTS = [ILLEGAL_ADDRESS, 702, 710, 714, 715, 716, 717, 718, 719, 721]
DEVICE_FAILURES = [214, 226, 810, 911]
PASSING_ERRORS = [1, 701, 720, 900]

PRELUDE = """
    import ctypes, json, sys, gpuheap
    driver = ctypes.CDLL("libcuda.so.1")

    def error_of(call):
        try:
            call()
        except gpuheap.Error as error:
            return str(error)
        return "no error"
"""


def test_only_a_kernels_fault_is_blamed_on_a_kernel(simulator):
    program = """
    stream, errors = gpuheap.heap().stream(), []
    for code in json.loads(sys.argv[1]):
        driver.simulatedFail(code)
        errors.append(error_of(stream.synchronize))
    print(json.dumps(errors))
    """
    codes = KERNEL_FAULTS + DEVICE_FAILURES + PASSING_ERRORS
    errors = json.loads(output_of(PRELUDE + program, json.dumps(codes), **simulator))

    def codes_with(words):
        return [code for code, error in zip(codes, errors, strict=True) if words in error]

    assert codes_with("An earlier kernel faulted") == codes_with("gpuheap check") == KERNEL_FAULTS
    assert codes_with("context is unusable") == KERNEL_FAULTS + DEVICE_FAILURES
    assert codes_with("cuStreamSynchronize") == codes


@pytest.mark.parametrize("hidden", ["", "cuMemCreate,cuCtxRecordEvent"])
def test_every_call_that_needs_the_device_names_the_fault(simulator, hidden):
    program = f"""
    heap = gpuheap.Heap(limit="64MiB")
    stream = heap.stream()
    buffer, other = heap.alloc("8MiB"), heap.alloc("8MiB", stream=stream)
    event, pinned = stream.record(), gpuheap.alloc_pinned("8MiB")
    heap.alloc("32MiB", stream=stream).free()
    driver.simulatedFail({ILLEGAL_ADDRESS})
    calls = [
        lambda: heap.alloc("32MiB"),
        lambda: heap.alloc(1, stream=stream),
        lambda: gpuheap.malloc(1),
        lambda: gpuheap.alloc_pinned("64MiB"),
        lambda: buffer.fill(0),
        lambda: buffer.upload(pinned),
        lambda: buffer.upload(bytes(buffer.nbytes)),
        lambda: buffer.download(bytearray(buffer.nbytes)),
        lambda: buffer.copy_from(other),
        lambda: stream.call(print),
        lambda: event.done,
        event.synchronize,
        stream.record,
        stream.synchronize,
        heap.stream,
        heap.trim,
        heap.close,
    ]
    print(json.dumps([error_of(call) for call in calls]))
    """
    errors = json.loads(output_of(PRELUDE + program, GPUHEAP_CUDA_WITHOUT=hidden, **simulator))
    assert [error.split(" (")[0] for error in errors] == ["An earlier kernel faulted"] * 17


def test_frees_and_exit_are_quiet_and_the_recording_is_complete(simulator, tmp_path):
    program = f"""
    def work():
        heap = gpuheap.Heap()
        stream, pinned = heap.stream(), gpuheap.alloc_pinned(100)
        buffer = heap.alloc(100, stream=stream)
        buffer.used_on(heap.stream())
        buffer.upload(pinned)
        stream.call(print)  # CUDA drops it once the context is lost.
        return heap, stream, pinned, buffer, buffer.view("uint8")

    driver.simulatedStall()
    with gpuheap.record(sys.argv[1]):
        dropped, kept_to_the_end = work(), work()
        driver.simulatedFail({ILLEGAL_ADDRESS})
        del dropped
    print("done")
    """
    trace = tmp_path / "job.gpuheap"
    assert output_of(PRELUDE + program, str(trace), timeout=30, **simulator) == "done"
    assert [len(rows_of(trace, op)) for op in ("alloc", "free", "end")] == [2, 1, 1]
