"""Programs that lean on memory staying with its stream and library. Each counts what went wrong."""

import cupy
import numpy
import torch
from gpu_programs.common import stall

N = 16 << 20


def twice(turn):
    """The first turn loads kernels, which waits for the device and so hides a race."""
    wrong = 0
    for _ in range(2):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()
        wrong += turn()
    return wrong


def offload_stream():
    """A stream only copies. The tensor's own stream waits for it before it allocates again."""
    saved, batch = torch.empty(N, pin_memory=True), torch.full((N,), -1.0).pin_memory()
    copying, prefetching = torch.cuda.Stream(), torch.cuda.Stream()

    def turn():
        activation = torch.ones(N, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(copying):
            stall()
            saved.copy_(activation, non_blocking=True)
        del activation
        with torch.cuda.stream(prefetching):
            batch.to("cuda", non_blocking=True)
        torch.cuda.current_stream().wait_stream(copying)
        torch.cuda.synchronize()
        return int((saved != 1).sum())

    return twice(turn)


def cupy_array_on_a_torch_stream():
    side = torch.cuda.Stream()

    def turn():
        array = cupy.ones(N, "float32")
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            tensor = torch.from_dlpack(array)
            tensor.record_stream(side)
            stall()
            doubled = tensor * 2
        del array, tensor
        torch.zeros(N, device="cuda")
        torch.cuda.synchronize()
        return int((doubled != 2).sum())

    return twice(turn)


def cupy_worker_streams():
    """Inputs of the default stream are each used on a worker stream, and dropped."""

    def turn():
        inputs, outputs = [cupy.full(N, i + 1, "float32") for i in range(8)], []
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in inputs]
        torch.cuda.synchronize()
        for i, stream in enumerate(streams):
            x = inputs.pop(0)
            with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                if i % 2 == 0:
                    stall()
                outputs.append(x * 2)
        torch.cuda.synchronize()
        return sum(not (output == 2 * (i + 1)).all() for i, output in enumerate(outputs))

    return twice(turn)


def numba_beside_a_long_kernel():
    """With frees deferred, Numba's allocations wait for no kernel."""
    numpy.row_stack = numpy.vstack  # numba-cuda 0.30 needs it, and NumPy 2.5 has dropped it.
    from numba import cuda

    cuda.device_array(32)
    stall(0)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        stall(4)
    with cuda.defer_cleanup():
        for _ in range(20):
            cuda.device_array(4 << 20, "float32")
        return int(side.query())


def allocation_behind_a_python_callback():
    """Another thread has filled a stream's queue, behind a callback that waits for this one."""
    import threading

    blocked, other = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    with blocked:
        x = cupy.zeros(1024, "float32")
        cupy.add(x, 1, out=x)
        cupy.empty(N, "float32")
    blocked.synchronize()
    allocated, waits = threading.Event(), []
    blocked.launch_host_func(lambda _: waits.append(allocated.wait(30)), None)

    def fill_the_queue():
        with blocked:
            for _ in range(3000):
                cupy.add(x, 1, out=x)

    filling = threading.Thread(target=fill_the_queue)
    filling.start()
    filling.join(1)  # CUDA does not say when a queue is full.
    with other:
        cupy.empty(N, "float32")
    allocated.set()
    filling.join()
    blocked.synchronize()
    return int((x != 3001).sum()) + waits.count(False)
