"""PyTorch's pinned memory."""

import torch
from gpu_programs.common import stall

MiB = 1 << 20


def sources_outlive_their_copies():
    side, uploads = torch.cuda.Stream(), []
    stall(0), torch.full((4 * 3 * MiB,), 0, dtype=torch.uint8).pin_memory().cuda().sum()
    with torch.cuda.stream(side):
        stall()
        for value in range(4):
            source = torch.full((3 * MiB,), value, dtype=torch.uint8).pin_memory()
            uploads.append(source[MiB:].to("cuda", non_blocking=True))
            del source
    side.synchronize()
    back = uploads[3].to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    empty = torch.empty(0, pin_memory=True)
    return [
        [int(upload.sum()) for upload in uploads],
        back.is_pinned(),
        back[-1].item(),
        len(empty),
    ]


def data_loader():
    data = torch.utils.data.TensorDataset(torch.arange(64 * 1000).view(64, 1000))
    loader = torch.utils.data.DataLoader(data, batch_size=4, num_workers=2, pin_memory=True)
    return [
        [batch.is_pinned(), int(batch.to("cuda", non_blocking=True).sum())]
        for _ in range(2)
        for (batch,) in loader
    ]


def copies_in_a_graph():
    source, graph = torch.ones(1000).pin_memory(), torch.cuda.CUDAGraph()
    on_device = torch.zeros(1000, device="cuda")
    with torch.cuda.graph(graph):
        on_device.copy_(source, non_blocking=True)
        result = torch.empty(1000, pin_memory=True).copy_(on_device * 2, non_blocking=True)
    others = [torch.full((1000,), -1.0).pin_memory() for _ in range(8)]
    source.fill_(4)
    graph.replay()
    torch.cuda.synchronize()
    return [float(result.sum()), sum(float(other.sum()) for other in others)]


def held_bytes():
    """Return the active and the held bytes: with ten odd buffers, without them, and emptied."""

    def figures():
        stats = torch.cuda.host_memory_stats()
        return [stats["active_bytes.current"], stats["allocated_bytes.current"]]

    torch.ones(1, device="cuda")
    buffers = [torch.empty(17 * MiB + 1, dtype=torch.uint8, pin_memory=True) for _ in range(10)]
    seen = [figures()]
    buffers.clear()
    seen.append(figures())
    torch._C._host_emptyCache()
    return [*seen, figures()]


def growing_pinned_batches():
    """Returns by how many MiB more is pinned than PyTorch's powers of two can come to."""
    for mib in range(2, 130, 2):
        stall(0.025)
        batch = torch.empty(mib << 20, dtype=torch.uint8, pin_memory=True)
        batch.to("cuda", non_blocking=True)
        sent = torch.cuda.current_stream().record_event()
        stall(0.015)
        sent.synchronize()
        del batch
    return max((torch.cuda.host_memory_stats()["allocated_bytes.current"] >> 20) - 512, 0)


def direct_reads_into_pinned_memory():
    """Counts the addresses that a read with O_DIRECT would refuse."""
    torch.ones(1, device="cuda")
    sizes = 3_000_100, 8, 4096, 65536, 1 << 20, 2 << 20
    tensors = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes]
    return sum(tensor.data_ptr() % 512 != 0 for tensor in tensors[2:])
