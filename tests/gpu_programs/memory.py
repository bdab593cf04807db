import contextlib
import gc

import torch
from gpu_programs.common import heap, out_of_memory, raw, scatter_free_memory

from support import GiB, MiB

cuda = torch.cuda


def statistics():
    tensors = [raw(1000), raw(64 * MiB), raw(0)]
    seen = {"allocated": [cuda.memory_allocated(), torch.accelerator.memory_allocated()]}
    del tensors[1]
    seen["freed"] = cuda.memory_allocated(), cuda.max_memory_allocated(), cuda.memory_reserved()
    pool = cuda.MemPool()
    with cuda.use_mem_pool(pool):
        tensors.append(raw(32 * MiB))
    seen["joint peak"] = cuda.max_memory_allocated()
    cuda.empty_cache()
    seen["emptied"] = cuda.memory_reserved()
    cuda.reset_peak_memory_stats()
    cuda.reset_accumulated_memory_stats()
    raw(8 * MiB)
    stats = cuda.memory_stats()
    comparable = ("allocation.", "allocated_bytes.", "requested_bytes.", "active")
    seen["stats"] = {key: value for key, value in stats.items() if key.startswith(comparable)}
    seen["keys"], seen["summary"] = sorted(stats), len(cuda.memory_summary().splitlines())
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        tensors.append(raw(4 * MiB))
    seen["profiler"] = max(event.device_memory_usage for event in profile.key_averages())
    if heap():
        heap().validate()
        assert heap().stats().live_bytes == 1000 + 36 * MiB
        assert heap().stats().held_bytes == cuda.memory_reserved()
    return seen


def runs_out():
    observed = []
    kept = raw(GiB)
    torch._C._cuda_attach_out_of_memory_observer(lambda *report: observed.append(report))
    error = out_of_memory(lambda: raw(500 * GiB))
    return {
        "type": type(error).__name__,
        "arguments": len(error.args),
        "beginning": str(error).partition(" of which ")[0],
        "counted": [len(observed), cuda.memory_stats()["num_ooms"]],
        "afterwards": kept.fill_(1)[:9].sum().item(),
    }


def memory_fraction():
    if cuda.get_per_process_memory_fraction() == 1:
        cuda.set_per_process_memory_fraction(2 * GiB / cuda.mem_get_info()[1])
    allowed = cuda.get_per_process_memory_fraction() * cuda.mem_get_info()[1]
    kept = raw(int(0.4 * allowed))
    refused = [bool(out_of_memory(lambda s=share: raw(int(s * allowed)))) for share in (0.5, 0.7)]
    del kept
    return refused, raw(int(0.9 * allowed)).is_cuda, round(allowed / MiB)


def batch_size_finder():
    from accelerate.utils import find_executable_batch_size

    cuda.set_per_process_memory_fraction(GiB / cuda.mem_get_info()[1])

    @find_executable_batch_size(starting_batch_size=64)
    def train(batch_size):
        return len([raw(batch_size * 10 * MiB) for _ in range(4)]) * batch_size

    return train()


def limit_covers_the_pools():
    pool = cuda.MemPool()
    raw(900 * MiB)
    with cuda.use_mem_pool(pool):
        pooled = raw(600 * MiB)
        second_in_pool = out_of_memory(lambda: raw(600 * MiB))
    second_in_heap = out_of_memory(lambda: raw(600 * MiB))
    del pooled, pool
    raw(900 * MiB)
    return str(second_in_pool), str(second_in_heap), heap().stats().peak_held_bytes


def takes_nearly_all_after_frees(place):
    """Of 1 GiB. Return whether a freed block was withheld, and the large tensor's last byte."""
    tensors = [raw(16 * MiB).fill_(1) for _ in range(56)]
    freed = tensors.pop().data_ptr()
    cuda.synchronize()
    withheld = raw(16 * MiB).fill_(1).data_ptr() != freed
    del tensors
    pool = cuda.MemPool()
    with cuda.use_mem_pool(pool) if place == "pool" else contextlib.nullcontext():
        return withheld, raw(1000 * MiB).fill_(7)[-1].item()


def cycles_are_collected():
    gc.set_threshold(10**9)  # Only a shortage runs the collector.
    for _ in range(10):
        cycle = [raw(400 * MiB)]
        cycle.append(cycle)
    return cuda.memory_stats()["num_ooms"]


def memory_pool():
    pool = cuda.MemPool()
    with cuda.use_mem_pool(pool):
        tensor = torch.ones(5 * MiB, device="cuda")
        seen = {"users inside": pool.use_count()}
    seen["segments"] = [segment["total_size"] for segment in pool.snapshot()]
    seen["sum"] = tensor.sum().item()
    before = cuda.memory_reserved()
    del tensor, pool
    seen["released"] = before - cuda.memory_reserved()

    side, looped = cuda.Stream(), cuda.MemPool()
    for _ in range(20):
        with cuda.use_mem_pool(looped):
            raw(16 * MiB).record_stream(side)
        cuda.synchronize()
        raw(1)
    seen["after record_stream"] = sum(segment["total_size"] for segment in looped.snapshot())

    spare = cuda.MemPool(use_on_oom=True)
    with cuda.use_mem_pool(spare):
        ptr = raw(2 * GiB).data_ptr()
    cuda.set_per_process_memory_fraction(3 * GiB / cuda.mem_get_info()[1])
    seen["use_on_oom"] = raw(2 * GiB).data_ptr() == ptr
    return seen


def snapshot():
    from torch.cuda import _memory_viz

    cuda.memory._record_memory_history(stacks="python")
    tensors = [raw(3000), *scatter_free_memory(2, 20 * MiB), raw(40 * MiB)]
    pool = cuda.MemPool()
    with cuda.use_mem_pool(pool):
        tensors.append(raw(12 * MiB))
    taken = cuda.memory._snapshot()
    segments = taken["segments"]
    live = [b for s in segments for b in s["blocks"] if b["state"] == "active_allocated"]
    assert not heap() or heap().stats().stitched_allocations == 1
    assert {block["address"] for block in live} == {tensor.data_ptr() for tensor in tensors}
    assert all(sum(b["size"] for b in s["blocks"]) == s["total_size"] for s in segments)
    assert sum(segment["total_size"] for segment in segments) == cuda.memory_reserved()
    assert _memory_viz.segsum(taken)
    assert _memory_viz.trace_plot(taken)
    events = [e for e in taken["device_traces"][0] if e["action"].startswith(("alloc", "free"))]
    return {
        "live": sorted((b["requested_size"], b["frames"][0]["name"]) for b in live),
        "trace": [(event["action"], event["size"], bool(event["frames"])) for event in events],
    }


def replaces_the_allocator():
    library = cuda.memory.CUDAPluggableAllocator("libc.so.6", "malloc", "free")  # Never called.
    cuda.memory.change_current_allocator(library)
    return cuda.get_allocator_backend()


def one_tensor():
    return torch.ones(9, device="cuda").sum().item()
