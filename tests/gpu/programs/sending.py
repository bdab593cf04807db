import os
import sys

import torch
from gpu.programs.common import raw, scatter_free_memory, stall

from support import MiB

NOBODY = 65534


def drop_privileges():
    """Become a user who may not even trace the own processes, as in most containers."""
    import gpuheap.adapters.torch.sharing  # noqa: F401 - The checkout may be closed to that user.

    torch.ones(1, device="cuda").add_(1).sum().item()
    if os.getuid() == 0:
        os.setuid(NOBODY)


def receive(inbox, outbox):
    hooked = "gpuheap" in sys.modules
    drop_privileges()
    outbox.put("ready")
    tensors = inbox.get(timeout=60)
    sums = [tensor.sum().item() for tensor in tensors]
    torch._foreach_add_(tensors, 1)
    torch.cuda.synchronize()
    outbox.put([sums, hooked])
    inbox.get(timeout=60)
    del tensors
    outbox.put("dropped")


def sends_tensors(receiver):
    if receiver == "plain":
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # Without gpuheap's start-up file.
    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    child = context.Process(target=receive, args=(inbox, outbox))
    child.start()
    drop_privileges()
    outbox.get(timeout=120)

    survivors = scatter_free_memory(4, 8 * MiB)
    kept = torch.cuda.memory_allocated()
    tensors = [torch.zeros(count, device="cuda") for count in (100, 6 * MiB, 32 * MiB)]
    addresses = [tensor.data_ptr() for tensor in tensors]
    torch._foreach_add_(tensors, 1)
    stall()
    torch._foreach_add_(tensors, 1)  # The receiver must see work that is still queued.
    inbox.put(tensors)
    seen = dict(zip(("child saw", "child hooked"), outbox.get(timeout=60), strict=True))
    seen["child wrote"] = [tensor.double().sum().item() for tensor in tensors]
    seen["moved"] = addresses != [tensor.data_ptr() for tensor in tensors]

    inbox.put(None)  # The queue's thread lets go of the tensors when it sends the next thing.
    del tensors
    outbox.get(timeout=60)
    child.join(60)
    raw(512 * MiB)
    seen["still allocated"] = torch.cuda.memory_allocated() - kept
    return seen | {"exit": child.exitcode, "survivors": len(survivors)}
