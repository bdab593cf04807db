"""Trains GPT-2 on random tokens, and keeps some logits of every step by mistake.

It needs a GPU, PyTorch and transformers, and downloads nothing. The picture in the README is its
report:

    gpuheap run -o job.gpuheap examples/finetune.py
    gpuheap report --html job.html job.gpuheap
"""

import random

import torch
from transformers import GPT2Config, GPT2LMHeadModel

random.seed(0)
torch.manual_seed(0)
torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would make a new plan for every length.
model = GPT2LMHeadModel(GPT2Config(use_cache=False)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
history = []


def train_on(tokens):
    with torch.autocast("cuda", torch.bfloat16):
        output = model(input_ids=tokens, labels=tokens)
    history.append(output.logits[:, -128:].detach().clone())
    output.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return output.loss.item()


for _ in range(30):
    loss = train_on(torch.randint(50000, (8, random.randint(256, 768)), device="cuda"))

print(f"last loss {loss:.2f}")
