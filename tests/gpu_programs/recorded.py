"""Programs whose recordings the tests read."""

import torch
from gpu_programs.common import network, out_of_memory, raw


def trains():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        loss = model(torch.randn(512, 256, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        raw(77_777_777)
    del pool
    stats = torch.cuda.memory_stats()
    return [loss.item(), stats["requested_bytes.all.peak"], stats["reserved_bytes.all.peak"]]


def with_cupy():
    import cupy

    total = float(cupy.ones(1_000_000, "uint8").sum())
    return [total, cupy.get_default_memory_pool().total_bytes(), *trains()]


def runs_out():
    import cupy

    kept = raw(300 << 20), cupy.empty(200 << 20, "uint8")
    return [str(out_of_memory(lambda: raw(1 << 40))), len(kept)]
