"""An ordinary PyTorch job whose shapes change. It knows nothing of gpuheap.

Compare what `python examples/train.py` and `gpuheap run examples/train.py` print.
"""

import random

import torch

random.seed(0)
torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 6).cuda()
optimizer = torch.optim.AdamW(model.parameters())

for _ in range(30):
    batch = torch.randn(32, random.randint(32, 512), 512, device="cuda")
    loss = (model(batch) - batch.roll(1, 1)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

print(f"used {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB")
print(f"held {torch.cuda.max_memory_reserved() / 2**30:.2f} GiB")
