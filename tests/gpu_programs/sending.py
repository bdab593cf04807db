import ctypes
import io
import os
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import torch
from gpu_programs.common import raw, scatter_free_memory, stall

from support import MiB

NOBODY = 65534


def drop_privileges():
    """Become a user who may not even trace the own processes, as in most containers."""
    import gpuheap._adapters.torch.sharing  # noqa: F401 - The checkout may be closed to that user.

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


class OnlyTorch(pickle.Unpickler):
    """As strict as the unpicklers that inference servers use for new weights."""

    def find_class(self, module, name):
        assert module.partition(".")[0] in ("torch", "builtins", "collections"), module
        return super().find_class(module, name)


def serve():
    """A process that is no child of `multiprocessing`, and is not on the heap."""
    tensors = OnlyTorch(io.BytesIO(bytes.fromhex(input()))).load()
    sums = [tensor.sum().item() for tensor in tensors]
    for tensor in tensors:
        tensor.add_(1)
    torch.cuda.synchronize()
    same_storage = tensors[0].data_ptr() + 4 == tensors[-1].data_ptr()
    try:
        tensors[0].untyped_storage()._share_cuda_()
    except RuntimeError as error:
        refusal = str(error)[:50]
    return [sums, same_storage, refusal]


def sends_every_kind_of_tensor(when):
    """The sender holds the GIL for as long as the receiver runs."""
    early = torch.ones(100, device="cuda")
    if when == "late":
        import gpuheap

        gpuheap.install()
    graph = torch.cuda.CUDAGraph()
    early + early  # Its kernel is loaded before the capture.
    with torch.cuda.graph(graph):
        of_graph = early + early
    graph.replay()
    ordinary = [torch.full([count], 3.0, device="cuda") for count in (100, 200, MiB)]
    tensors = [*ordinary, early, of_graph, torch.ones(0, device="cuda"), ordinary[0][1:]]
    pickled = bytes(ForkingPickler.dumps(tensors))

    command = [sys.executable, "-m", "gpu_programs", "sending.serve"]
    unhooked = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=unhooked, **pipes) as receiver:
        print(pickled.hex(), file=receiver.stdin, flush=True)
        ctypes.PyDLL(None).waitpid(receiver.pid, None, 0)  # PyDLL keeps the GIL.
        seen = receiver.stdout.read().rpartition("RESULT ")[2]
    assert seen, "The receiver failed."
    handle = ordinary[1].untyped_storage()._share_cuda_()[1]
    return [seen, [tensor.sum().item() for tensor in tensors], type(handle).__name__]


def send_and_exit(pipe):
    pipe.send(torch.ones(1000, device="cuda"))
    pipe.recv()


def outlives_the_sender():
    context = torch.multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    sender = context.Process(target=send_and_exit, args=(there,))
    sender.start()
    there.close()
    tensor = here.recv()
    before = tensor.sum().item()
    here.send("opened")
    sender.join(60)
    return [before, tensor.sum().item(), sender.exitcode]


def send_parts(pipe):
    """Without gpuheap, these share one segment, so dropping two of them closes no handle."""
    raw(64 * MiB)
    pipe.send([torch.ones(count, device="cuda") for count in (MiB, MiB, MiB)])
    pipe.recv()


def drops_during_a_capture():
    """Returns how many elements are wrong after a replay."""
    context = torch.multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    sender = context.Process(target=send_parts, args=(there,))
    sender.start()
    there.close()
    tensors, graph, side = here.recv(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    total = tensors[0] + 1
    total.add_(1)
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        total.add_(1)
        with torch.cuda.stream(side):
            del tensors[1:]
    graph.replay()
    wrong = int((total != 4).sum())
    del tensors
    here.send("dropped")
    sender.join(60)
    return wrong + sender.exitcode
