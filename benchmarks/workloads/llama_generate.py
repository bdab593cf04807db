"""Generating text with a small Llama, with a new batch size and prompt length on every step."""

import random

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.workloads import Job
from benchmarks.workloads.common import DEVICE

STEPS = 3


def build() -> Job:
    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=6,
        num_attention_heads=16,
        num_key_value_heads=16,
    )
    with torch.device(DEVICE):
        model = LlamaForCausalLM(config).bfloat16().eval()

    def generate(shapes: random.Random) -> torch.Tensor:
        shape = shapes.randint(4, 48), shapes.randint(100, 1500)
        prompt = torch.randint(30000, shape, device=DEVICE)
        return model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=30,
            min_new_tokens=30,
            do_sample=False,
            pad_token_id=0,
        )

    return lambda shapes, steps: [generate(shapes) for _ in range(steps)]
