"""Calling the CUDA driver as a library would, with no help from gpuheap."""

import ctypes
import functools

NOT_READY = 600


def cuda(name, *arguments):
    """Return the call, to be made from the line that the checker should see."""
    function = ctypes.CDLL("libcuda.so.1")[name]
    function.errcheck = lambda status, *_: succeed(status, name)
    wide = (ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments)
    return functools.partial(function, *wide)


def succeed(status, name):
    """Return False for work that is not done yet."""
    if status not in (0, NOT_READY):
        raise RuntimeError(f"{name} failed with {status}")
    return status == 0


def made_by(name, *arguments):
    """The handle or address that a call gives through its first parameter."""
    made = ctypes.c_uint64()
    cuda(name, ctypes.byref(made), *arguments)()
    return made.value


def bounds_of(address):
    """The start and size of the driver's own allocation there, or None."""
    start, size = ctypes.c_uint64(), ctypes.c_size_t()
    range_start_and_size = (ctypes.c_int * 2)(11, 12)
    answers = (ctypes.c_void_p * 2)(ctypes.addressof(start), ctypes.addressof(size))
    cuda("cuPointerGetAttributes", 2, range_start_and_size, answers, address)()
    return (start.value, size.value) if size.value else None


def capture(stream, *work):
    """Return the graph."""
    strictest_mode, graph = 0, ctypes.c_uint64()
    cuda("cuStreamBeginCapture_v2", stream, strictest_mode)()
    for queue in work:
        queue()
    cuda("cuStreamEndCapture", stream, ctypes.byref(graph))()
    return graph.value


def copy_of_rows(shape, to, source, **fields):
    """A pointer to a CUDA_MEMCPY2D or 3D between two addresses of the device."""
    from cuda.bindings import driver

    copy = getattr(driver, f"CUDA_MEMCPY{shape}")()
    copy.dstMemoryType = copy.srcMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
    copy.dstDevice, copy.srcDevice = to, source
    for name, value in fields.items():
        setattr(copy, name, value)
    pointer = ctypes.c_void_p(copy.getPtr())
    pointer.keeps_alive = copy
    return pointer


def new_context(kind):
    """The handle of a "green" or "separate" context of device 0."""
    create = getattr(ctypes.CDLL("libcuda.so.1"), "simulatedCreateContext", None)
    if create is not None:
        create.restype = ctypes.c_uint64
        return create(kind == "green")

    from cuda.bindings import driver

    if kind == "separate":
        return int(driver.cuCtxCreate(None, 0, 0)[1])
    _, processors = driver.cuDeviceGetDevResource(
        0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    )
    _, description = driver.cuDevResourceGenerateDesc([processors], 1)
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    _, green = driver.cuGreenCtxCreate(description, 0, flags)
    return int(driver.cuCtxFromGreenCtx(green)[1])
