"""Training ResNet-50 on images of changing size."""

import random

import torch
from torchvision.models import resnet50

from benchmarks.workloads import Job
from benchmarks.workloads.common import DEVICE, train

STEPS = 12


def build() -> Job:
    with torch.device(DEVICE):
        model = resnet50()
    optimizer = torch.optim.AdamW(model.parameters())

    def loss(side: int) -> torch.Tensor:
        return model(torch.randn(64, 3, side, side, device=DEVICE)).float().square().mean()

    def run(shapes: random.Random, steps: int) -> list[torch.Tensor]:
        # cuDNN plans every convolution for each new size. With a new size on every step, that
        # would hide the allocator's time, so a pass draws one small size and one large one.
        sides = shapes.randint(160, 255), shapes.randint(256, 352)
        return train(optimizer, steps, lambda: loss(shapes.choice(sides)))

    return run
