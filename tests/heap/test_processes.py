"""Exit, fork, and blocks shown to other processes."""

import json

import pytest

import gpuheap
from gpuheap._memory import sharing
from support import MiB
from support.processes import output_of, python


def test_buffers_and_daemon_threads_may_outlive_the_heap(device):
    program = """
        import sys, threading, gpuheap
        heap = gpuheap.Heap(driver=sys.argv[1], limit="8MiB")
        shared = gpuheap.heap(driver=sys.argv[1])
        stream = heap.stream()
        kept = heap.alloc(100), shared.alloc(100), heap.alloc(100, stream=stream)
        started = threading.Barrier(4)

        def churn():
            own = heap.stream()
            started.wait()
            while True:
                own.call(lambda: None)
                shared.alloc(3 << 20, stream=own).free()
                shared.trim()
                own.synchronize()

        for _ in range(3):
            threading.Thread(target=churn, daemon=True).start()
        started.wait()
        shared.trim()
        print("done")
    """
    for _ in range(3):
        assert output_of(program, device.name) == "done"


def test_exit_does_not_wait_for_a_stalled_stream(device):
    program = """
        import sys, threading, gpuheap
        heap = gpuheap.Heap(driver=sys.argv[1])
        stream = heap.stream()
        block, running = heap.alloc(100, stream=stream), threading.Event()
        stream.call(lambda: (running.set(), threading.Event().wait(100)))
        running.wait()
        print("done")
    """
    assert output_of(program, device.name, timeout=30) == "done"


def test_finalizer_cannot_hang_on_a_function_that_shutdown_stranded(device):
    program = """
        import sys, threading, gpuheap

        class Owner:
            def __del__(self):
                self.heap.close()

        owner = Owner()
        owner.heap = gpuheap.Heap(driver=sys.argv[1])
        stream, running = owner.heap.stream(), threading.Event()
        owner.block = owner.heap.alloc(100, stream=stream)
        stream.call(eval("lambda: (running.set(), never.wait(100))",
                         dict(running=running, never=threading.Event())))
        running.wait()
    """
    result = python(program, device.name, timeout=30)
    assert result.returncode == 0
    assert "Python is shutting down" in result.stderr


def test_shortage_of_addresses_is_relieved_and_explained():
    program = """
        import resource, gpuheap
        heap = gpuheap.Heap(driver="host")
        heap.on_pressure(lambda nbytes: print("asked"))
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        heap.alloc("4MiB")
    """
    result = python(program)
    assert result.stdout == "asked\n"
    assert "ulimit -v" in result.stderr


@pytest.mark.parametrize("kind", ["gpuheap.heap", "gpuheap.Heap"])
def test_forked_child_leaves_the_parents_data_alone(device, kind):
    program = f"""
        import ctypes, os, sys, warnings, gpuheap
        from support import devices
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        device = dict(host=devices.HostDevice, cuda=devices.CudaDevice)[sys.argv[1]]()
        heap = {kind}(driver=device.name)
        stream = heap.stream()
        blocks = [heap.alloc(size, stream=stream) for size in (100, 4 << 20)]
        for block in blocks:
            device.fill(block, 1, stream)
        stream.synchronize()
        if os.fork() == 0:
            sizes = [block.nbytes for block in blocks]
            del blocks, block, stream
            try:
                for size in sizes:
                    own = heap.alloc(size)
                    ctypes.memset(own.ptr, 2, size)
                heap.trim()
                heap.validate()
                print("allocated")
            except gpuheap.Error as error:
                print(error)
            sys.exit()
        print(os.wait()[1], all(device.holds(block, 1) for block in blocks))
    """
    child, parent = output_of(program, device.name).splitlines()
    assert parent == "0 True"
    assert ("allocated" if device.name == "host" else "'spawn' method") in child


RECEIVER = """
    import json, resource, sys
    from gpuheap._memory import sharing
    from support import devices
    resource.setrlimit(resource.RLIMIT_NOFILE, (180, 180))
    device = dict(host=devices.HostDevice, cuda=devices.CudaDevice)[sys.argv[1]]()
    block = sharing.SharedBlock(sharing.Ticket(*json.loads(sys.argv[2])), device.driver)
    size = int(sys.argv[3])
    print(set(device.read(block.ptr, size)))
    device.fill_at(block.ptr, size, 2)
    device.synchronize()
    block.close()
"""


@pytest.mark.parametrize("size", [1000, 9 * MiB, 400 * MiB])
def test_another_process_sees_and_changes_a_block(device, heap, size):
    neighbours = [heap.alloc(size) for size in (1000, 5 * MiB, 3 * MiB, 6 * MiB, 2 * MiB)]
    del neighbours[1::2]
    block = heap.alloc(size)
    for buffer in block, *neighbours:
        device.fill(buffer, 1)
    device.synchronize()
    ticket = json.dumps(sharing.offer(heap, block.ptr))
    assert output_of(RECEIVER, device.name, ticket, str(size)) == "{1}"
    assert device.holds(block, 2)
    assert all(device.holds(neighbour, 1) for neighbour in neighbours)


def test_ticket_is_refused_with_the_cause(device, heap):
    block = heap.alloc(100)
    ticket = sharing.offer(heap, block.ptr)
    with pytest.raises(gpuheap.Error, match="not one of its own"):
        sharing.SharedBlock(ticket._replace(secret="0"), device.driver)
    block.free()
    with pytest.raises(gpuheap.Error, match="No live block"):
        sharing.SharedBlock(ticket, device.driver)


def test_ticket_of_a_finished_process_says_so(host):
    sender = """
        import json, gpuheap
        from gpuheap._memory import sharing
        heap = gpuheap.Heap(driver="host")
        block = heap.alloc(1)
        print(json.dumps(sharing.offer(heap, block.ptr)))
    """
    with pytest.raises(gpuheap.Error, match="must keep running"):
        sharing.SharedBlock(sharing.Ticket(*json.loads(output_of(sender))), host.driver)


@pytest.mark.gpu
def test_older_driver_gets_plain_segments_and_still_orders_dead_streams():
    program = """
        import gpuheap
        from support import devices
        device = devices.CudaDevice()
        heap, stream = device.heap(limit="16MiB"), device.driver.create_stream()
        old, latch = heap.alloc("8MiB", stream=stream), device.latch(stream)
        ptr = old.ptr
        device.driver.destroy_stream(stream)
        old.free()
        new = heap.alloc("8MiB")
        latch.release()
        print(heap.stitching, new.ptr == ptr, heap.alloc("8MiB").ptr == ptr)
        device.finish()
    """
    result = python(program, GPUHEAP_CUDA_WITHOUT="cuMemCreate,cuCtxRecordEvent")
    assert (result.stdout, result.stderr) == ("False False True\n", "")
