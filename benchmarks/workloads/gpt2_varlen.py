"""Training GPT-2, with a new sequence length on every step."""

import random

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.workloads import Job
from benchmarks.workloads.common import DEVICE, train

STEPS = 10


def build() -> Job:
    with torch.device(DEVICE):
        model = GPT2LMHeadModel(GPT2Config())
    optimizer = torch.optim.AdamW(model.parameters())

    def loss(shapes: random.Random) -> torch.Tensor:
        tokens = torch.randint(30000, (16, shapes.randint(64, 1024)), device=DEVICE)
        return model(input_ids=tokens, labels=tokens).loss

    return lambda shapes, steps: train(optimizer, steps, lambda: loss(shapes))
