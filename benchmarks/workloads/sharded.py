"""One rank of eight under FSDP2, which uses several streams. The other ranks send it nothing."""

import random

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.workloads import Job
from benchmarks.workloads.common import DEVICE

STEPS = 10
WIDTH, LAYERS = 2048, 12


def build() -> Job:
    torch.cuda.set_device(0)
    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    layers = [
        torch.nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, 0.0, batch_first=True, device=DEVICE)
        for _ in range(LAYERS)
    ]
    model = torch.nn.Sequential(*layers)
    for part in (*layers, model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters())
    # The whole model was on the device before it was sharded, and that is no part of the job.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()

    def run(shapes: random.Random, steps: int) -> list[torch.Tensor]:
        for _ in range(steps):
            shape = 8, shapes.randrange(256, 1500), WIDTH
            model(torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)).float().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return []  # Nothing arrives from the other ranks, so the weights mean nothing.

    return run
