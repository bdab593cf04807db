"""Planted errors in programs that use PyTorch."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch

ONE_BLOCK = 1, 1, 1

synchronize = torch.cuda.synchronize


@functools.cache
def kernel(name: str) -> Callable[..., None]:
    """Stands for an extension's kernel, and needs no minute in nvcc."""
    return torch.cuda._compile_kernel(Path(__file__).with_name("kernels.cu").read_text(), name)


def borrowed(tensor: torch.Tensor, **changes: str) -> torch.Tensor:
    """A tensor at the same address that owns nothing, as `from_blob` makes in an extension."""
    interface = tensor.__cuda_array_interface__ | changes
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def no_bound_test(wrong: bool) -> None:  # out-of-bounds
    values = torch.zeros(501, dtype=torch.int32, device="cuda")  # allocated
    kernel("number")(ONE_BLOCK, (512 if wrong else 501, 1, 1), [values])  # used


def no_room_for_the_terminator(wrong: bool) -> None:  # out-of-bounds
    text = torch.ones(1001 if wrong else 1002, dtype=torch.uint8, device="cuda")  # allocated
    kernel("end_text")(ONE_BLOCK, (1, 1, 1), [text, 1001])  # used


def padding_label_is_counted(wrong: bool) -> None:  # out-of-bounds
    counts = torch.zeros(10, dtype=torch.int32, device="cuda")  # allocated
    labels = torch.tensor([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, -1], dtype=torch.int32, device="cuda")
    kernel("count")(ONE_BLOCK, (12 if wrong else 11, 1, 1), [labels, counts])  # used


def halves_taken_for_floats(wrong: bool) -> None:  # out-of-bounds
    values = torch.empty(100, dtype=torch.float16, device="cuda")  # allocated
    borrowed(values, typestr="<f4" if wrong else "<f2").fill_(1)  # used


def last_element_reads_its_successor(wrong: bool) -> None:  # out-of-bounds --guard
    values = torch.ones(1024, device="cuda")  # allocated
    steps = torch.zeros(1024, device="cuda")
    threads = 1024 if wrong else 1023
    kernel("subtract_neighbour")(ONE_BLOCK, (threads, 1, 1), [values, steps, 0, 1])  # used


def write_after_free(wrong: bool) -> None:  # use-after-free
    values = torch.ones(1024, device="cuda")  # allocated
    view = borrowed(values)
    if wrong:
        del values  # freed
    successor = torch.zeros(1024, device="cuda")
    view.fill_(2)  # used
    successor.add_(1)  # innocent


def read_after_resize(wrong: bool) -> object:  # use-after-free
    values = torch.ones(1024, device="cuda")  # allocated
    view = borrowed(values)
    values.resize_(4096)  # freed
    return (view if wrong else values[:1024]) * 2  # used


def graph_input_is_replaced(wrong: bool) -> None:  # use-after-free
    batch = torch.ones(1024, device="cuda")  # allocated
    output, graph = batch * 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.mul(batch, 2, out=output)
    if wrong:
        batch = torch.rand(1024, device="cuda")  # freed
    else:
        batch.copy_(torch.rand(1024, device="cuda"))
    graph.replay()  # used
    synchronize()


def weights_of_a_graphed_product_are_freed(wrong: bool) -> None:  # use-after-free
    weights = torch.rand(256, 256, dtype=torch.bfloat16, device="cuda")  # allocated
    batch, graph, side = torch.rand_like(weights), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    synchronize()
    with torch.cuda.stream(side):
        output = batch @ weights
    with torch.cuda.graph(graph, stream=side):
        torch.mm(batch, weights, out=output)
    if wrong:
        del weights  # freed
    graph.replay()  # used
    synchronize()


def double_free(wrong: bool) -> None:  # double-free
    workspace = torch.cuda.caching_allocator_alloc(512)  # allocated
    torch.cuda.caching_allocator_delete(workspace)  # freed
    if wrong:
        with contextlib.suppress(RuntimeError):
            torch.cuda.caching_allocator_delete(workspace)  # used


def free_of_an_advanced_pointer(wrong: bool) -> None:  # invalid-free
    workspace = torch.cuda.caching_allocator_alloc(512)  # allocated
    cursor = workspace + 256
    with contextlib.suppress(RuntimeError):
        torch.cuda.caching_allocator_delete(cursor if wrong else workspace)  # used


def download_of_empty(wrong: bool) -> object:  # uninitialized
    totals = (torch.empty if wrong else torch.zeros)(1024, device="cuda")  # allocated
    return totals.cpu()  # used


def free_under_a_copy(wrong: bool) -> None:  # stream-race
    values = torch.ones(1 << 20, device="cuda")  # allocated
    on_host, side = torch.empty(1 << 20, pin_memory=True), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        on_host.copy_(values, non_blocking=True)  # used
    if not wrong:
        values.record_stream(side)
    del values  # freed
    torch.zeros(1 << 20, device="cuda")  # innocent
    synchronize()


def free_under_a_reduction(wrong: bool) -> object:  # stream-race
    values = torch.ones(1 << 20, device="cuda")  # allocated
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        total = values.sum()  # used
    if not wrong:
        torch.cuda.current_stream().wait_stream(side)
    del values  # freed
    torch.zeros(1 << 20, device="cuda")  # innocent
    synchronize()
    return total


def matrix_uploaded_every_step(wrong: bool) -> None:  # needless-copy
    matrix, residual = torch.rand(512, 512) / 512, torch.ones(512, device="cuda")
    for step in range(30):
        if wrong or step == 0:
            on_device = matrix.cuda()  # uploaded
        residual = (on_device * residual).sum(1)
        if step % 10 == 0:
            residual.cpu()  # innocent


def constant_built_on_the_host(wrong: bool) -> object:  # needless-copy
    return torch.ones(4096).cuda() if wrong else torch.ones(4096, device="cuda")  # uploaded


def down_and_straight_up(wrong: bool) -> object:  # needless-copy
    result = torch.rand(4096, device="cuda")
    kept = result.cpu() if wrong else result
    return kept.cuda() + 1  # uploaded


def asynchronous_upload_is_not_pinned(wrong: bool) -> object:  # needless-copy
    batch = torch.rand(1 << 20, pin_memory=not wrong)
    on_device = batch.cuda(non_blocking=True)  # uploaded
    return on_device + 1


def workspace_is_never_used(wrong: bool) -> object:  # unused
    values = torch.ones(4096, device="cuda")
    workspace = torch.empty(4096, device="cuda")  # allocated
    return torch.mul(values, 2, out=None if wrong else workspace)
