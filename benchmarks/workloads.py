"""Real PyTorch jobs with changing shapes, on random weights (no download)."""

import functools
import random
from collections.abc import Callable

import torch
import torchvision
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from benchmarks.models import encoder


def train(model: torch.nn.Module, steps: int, loss_of_batch: Callable[[], torch.Tensor]) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of_batch()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def gpt2_varlen(steps: int = 30) -> list[torch.Tensor]:
    model = GPT2LMHeadModel(GPT2Config())

    def loss() -> torch.Tensor:
        tokens = torch.randint(30000, (16, random.randint(64, 1024)))
        return model(input_ids=tokens, labels=tokens).loss

    train(model, steps, loss)
    return list(model.parameters())


def llama_generate(steps: int = 5) -> list[torch.Tensor]:
    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=6,
        num_attention_heads=16,
        num_key_value_heads=16,
    )
    model = LlamaForCausalLM(config).bfloat16().eval()
    texts = []
    for _ in range(steps):
        prompt = torch.randint(30000, (random.randint(4, 48), random.randint(100, 1500)))
        text = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=30,
            min_new_tokens=30,
            do_sample=False,
            pad_token_id=0,
        )
        texts.append(text)
    return texts


def resnet_multiscale(steps: int = 24) -> list[torch.Tensor]:
    model = torchvision.models.resnet50()

    def loss() -> torch.Tensor:
        side = random.choice([160, 224, 288, 352])
        return model(torch.randn(64, 3, side, side)).float().square().mean()

    train(model, steps, loss)
    return list(model.parameters())


def distillation() -> None:
    """Three streams: one prefetches batches, one runs a teacher, and one trains a student."""
    teacher, student = encoder(width=1024, layers=12).eval(), encoder(width=1024, layers=4)
    main, teaching, copying = torch.cuda.current_stream(), *_side_streams()
    data = torch.randn(48 * 1024, 1024, device="cpu", dtype=torch.bfloat16).pin_memory()
    teaching.wait_stream(main)

    def prefetch() -> torch.Tensor:
        with torch.cuda.stream(copying):
            rows = data[: 48 * 16 * random.randint(4, 64)]
            return rows.to("cuda", non_blocking=True).view(48, -1, 1024)

    upcoming = [prefetch()]

    def loss() -> torch.Tensor:
        batch = upcoming.pop()
        for stream in main, teaching:
            stream.wait_stream(copying)
            batch.record_stream(stream)
        upcoming.append(prefetch())
        with torch.cuda.stream(teaching), torch.no_grad():
            wanted = teacher(batch)
        output = student(batch)
        main.wait_stream(teaching)
        wanted.record_stream(main)
        distance = (output - wanted).square().mean()
        if not distance.isfinite():
            raise FloatingPointError("The loss diverged.")
        return distance

    train(student, 24, loss)


def sharded(steps: int = 60) -> None:
    """One rank of eight under FSDP2, which uses several streams. The others send it nothing."""
    model, optimizer = _sharded_model()
    for _ in range(steps):
        batch = torch.randn(8, random.randrange(256, 1500), 2048, dtype=torch.bfloat16)
        model(batch).float().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@functools.cache
def _sharded_model() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """Made once, since each FSDP model takes new streams."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.backends.cuda.enable_cudnn_sdp(False)  # It would compile a plan for each length.
    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    layer = functools.partial(torch.nn.TransformerEncoderLayer, batch_first=True)
    model = torch.nn.Sequential(*(layer(2048, 16, 8192, 0.0) for _ in range(12)))
    with torch.device("cpu"):  # FSDP keeps its own bookkeeping in tensors of the default device.
        for part in (*model, model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return model, torch.optim.AdamW(model.parameters())


@functools.cache
def _side_streams() -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """The same two on every pass, as in a job that runs once: PyTorch keeps a pool a stream."""
    return torch.cuda.Stream(), torch.cuda.Stream()
