"""A kernel that really faults. Each runs in a process of its own, whose context it ruins."""

import json

import pytest

from support.processes import python

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]

PROGRAM = """
    import json, sys, cupy, gpuheap
    source = 'extern "C" __global__ void fault(char* block) { %s; }' % sys.argv[1]
    heap = gpuheap.Heap(driver="cuda")
    stream = heap.stream()
    buffer, pinned = heap.alloc(100, stream=stream), gpuheap.alloc_pinned(100)
    buffer.upload(pinned)
    with cupy.cuda.ExternalStream(stream.handle):
        cupy.RawKernel(source, "fault")((1,), (1,), (cupy.uint64(buffer.ptr),))

    errors = []
    for call in stream.synchronize, buffer.download, heap.close:
        try:
            call()
        except gpuheap.Error as error:
            errors.append(str(error))
    print(json.dumps(errors))
"""


@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("*(volatile int*)16 = 1", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("*(volatile int*)(block + 1) = 1", "CUDA_ERROR_MISALIGNED_ADDRESS"),
        ("assert(block == nullptr)", "CUDA_ERROR_ASSERT"),
    ],
)
def test_errors_name_the_fault_and_the_process_exits(statement, code):
    result = python(PROGRAM, statement)
    assert result.returncode == 0, result.stderr
    errors = json.loads(result.stdout)
    assert [error.split(":")[0] for error in errors] == [f"An earlier kernel faulted ({code}"] * 3
