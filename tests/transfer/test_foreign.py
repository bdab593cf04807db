import ctypes

import pytest

import gpuheap
from gpuheap._memory.foreign import identify


def instance(class_name, **attributes):
    return type("Subclass", (type(class_name, (), attributes),), {})()


@pytest.mark.parametrize(
    ("thing", "expected"),
    [
        (instance("Stream", cuda_stream=7, stream_id=3), (False, 7)),
        (instance("Event", cuda_event=8, event_id=3), (True, 8)),
        (instance("ExternalStream", ptr=9), (False, 9)),
        (instance("Event", ptr=10), (True, 10)),
        (instance("Stream", handle=ctypes.c_void_p(None)), (False, 0)),
        (instance("Event", handle=instance("CUevent", __int__=lambda self: 11)), (True, 11)),
    ],
)
def test_handle_is_found_under_each_librarys_name(thing, expected):
    assert identify(thing) == expected


def test_pointer_of_something_else_is_no_stream(host):
    with pytest.raises(gpuheap.InvalidArgumentError, match="A stream is"):
        host.heap().alloc(1, instance("MemoryPointer", ptr=0))


def test_host_driver_refuses_a_cuda_event(host):
    with pytest.raises(gpuheap.InvalidArgumentError, match="CUDA event"):
        host.heap().alloc(1, instance("Event", ptr=10))
