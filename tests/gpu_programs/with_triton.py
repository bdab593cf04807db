import hashlib

import torch
import triton
import triton.language as tl


@triton.jit
def softmax(source, target, columns, width: tl.constexpr):
    offsets = tl.program_id(0) * columns + tl.arange(0, width)
    mask = tl.arange(0, width) < columns
    values = tl.load(source + offsets, mask=mask, other=-float("inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(target + offsets, powers / tl.sum(powers), mask=mask)


@triton.autotune([triton.Config({"width": width}) for width in (256, 1024)], key=[])
@triton.jit
def add(left, right, sums, length, width: tl.constexpr):
    offsets = tl.program_id(0) * width + tl.arange(0, width)
    mask = offsets < length
    total = tl.load(left + offsets, mask=mask) + tl.load(right + offsets, mask=mask)
    tl.store(sums + offsets, total, mask=mask)


def added(left, right):
    sums, length = torch.empty_like(left), left.numel()
    add[lambda chosen: (triton.cdiv(length, chosen["width"]),)](left, right, sums, length)
    return sums


def computes():
    torch.manual_seed(0)
    digest = hashlib.sha256()
    for rows in range(3, 400, 14):
        scores, shares = (
            torch.randn(rows, 781, device="cuda"),
            torch.empty(rows, 781, device="cuda"),
        )
        softmax[(rows,)](scores, shares, 781, width=1024)
        digest.update(added(scores, shares).cpu().numpy().tobytes())
    return digest.hexdigest()
