"""Several devices: of the host driver, and of the simulated one."""

from gpuheap import _core
from support import MiB
from support.processes import output_of


def test_devices_share_no_limit_memory_or_statistics():
    program = """
        import gpuheap
        first, second, third = heaps = [gpuheap.heap(device) for device in range(3)]
        kept = [first.alloc("60MiB"), second.alloc("50MiB", stream=second.stream())]
        pressed = []
        for heap in heaps:
            heap.on_pressure(lambda _, heap=heap: pressed.append(heap.device))
        try:
            first.alloc("10MiB")
        except gpuheap.OutOfMemoryError as error:
            print(str(error).split(":")[0], pressed)
        kept.pop(0).free()
        for heap in heaps:
            heap.trim(), heap.validate()
            print(heap.stats().live_bytes >> 20, heap.stats().held_bytes >> 20)
    """
    variables = {"GPUHEAP_DRIVER": "host", "GPUHEAP_HOST_DEVICES": "3", "GPUHEAP_LIMIT": "64MiB"}
    lines = output_of(program, **variables).splitlines()
    assert lines == ["Out of memory on device 0 [0]", "0 0", "50 50", "0 0"]


def test_block_is_not_reused_while_a_stream_of_another_device_reads_it(host, monkeypatch):
    monkeypatch.setenv("GPUHEAP_HOST_DEVICES", "2")
    heap, reader = host.heap(), host.heap(device=1).stream()
    host.driver = _core.open_driver("host", 1)
    host.latch(reader)
    with heap.alloc(8 * MiB) as buffer:
        address = buffer.ptr
        buffer.used_on(reader)
    assert abs(heap.alloc(8 * MiB).ptr - address) >= 8 * MiB


def test_copy_between_devices_gives_each_end_its_context_and_pitch(simulator):
    program = """
        import gpuheap
        stream = gpuheap.heap(2).stream()
        to, source = gpuheap.heap(2).alloc(300), gpuheap.heap(1).alloc(300)
        rows = gpuheap.heap(1).alloc_pitched(100, 3)
        print(to.ptr, source.ptr, rows.ptr, stream.handle, flush=True)
        to.copy_from(source, stream)
        to.copy_from(rows, stream)
        rows.copy_from(to)
    """
    addresses, *copies = output_of(program, **simulator, SIMULATED_DEVICES="3").splitlines()
    to, source, rows, stream = addresses.split()
    assert copies == [
        f"{to}@2 <- {source}@1, 300 on {stream}",
        f"{to}@2 by 100 <- {rows}@1 by 512, 100x3 on {stream}",
        f"{rows}@1 by 512 <- {to}@2 by 100, 100x3 on 0",
    ]
