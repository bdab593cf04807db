"""Three streams: one prefetches batches, one runs a teacher, and one trains a student."""

import random

import torch

from benchmarks.workloads import Job
from benchmarks.workloads.common import DEVICE, encoder, train

STEPS = 8


def build() -> Job:
    teacher, student = encoder(width=1024, layers=12).eval(), encoder(width=1024, layers=4)
    optimizer = torch.optim.AdamW(student.parameters())
    main, teaching, copying = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    data = torch.randn(48 * 1024, 1024, dtype=torch.bfloat16).pin_memory()
    teaching.wait_stream(main)
    upcoming = []

    def prefetch(shapes: random.Random) -> None:
        with torch.cuda.stream(copying):
            rows = data[: 48 * shapes.randint(64, 1024)]
            upcoming.append(rows.to(DEVICE, non_blocking=True).view(48, -1, 1024))

    def loss(shapes: random.Random) -> torch.Tensor:
        if not upcoming:
            prefetch(shapes)
        batch = upcoming.pop()
        for stream in main, teaching:
            stream.wait_stream(copying)
            batch.record_stream(stream)
        prefetch(shapes)
        with torch.cuda.stream(teaching), torch.no_grad():
            wanted = teacher(batch)
        output = student(batch)
        main.wait_stream(teaching)
        wanted.record_stream(main)
        distance = (output - wanted).square().mean()
        if not distance.isfinite():
            raise FloatingPointError("The loss diverged.")
        return distance

    return lambda shapes, steps: train(optimizer, steps, lambda: loss(shapes))
