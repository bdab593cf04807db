"""What several jobs share: a training loop, and a plain transformer."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

DEVICE = "cuda"


def train(
    optimizer: torch.optim.Optimizer, steps: int, loss_of_batch: Callable[[], torch.Tensor]
) -> list[torch.Tensor]:
    """Return the trained weights."""
    for _ in range(steps):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = loss_of_batch()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer.param_groups[0]["params"]


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // 64
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.project(hidden).unflatten(-1, (3, self.heads, 64)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would plan anew for every shape.
            attended = nn.functional.scaled_dot_product_attention(*heads)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


def encoder(width: int, layers: int) -> nn.Module:
    return nn.Sequential(*[_Layer(width) for _ in range(layers)]).to(DEVICE)
