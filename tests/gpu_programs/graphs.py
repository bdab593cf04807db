from types import SimpleNamespace

import torch
from gpu_programs.common import heap, network, raw

from support import GiB, MiB


def captured_training():
    model, batch, losses = network(), torch.randn(128, 256, device="cuda"), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            optimizer.zero_grad()
            step()
    torch.cuda.current_stream().wait_stream(side)

    graph, doomed = torch.cuda.CUDAGraph(), raw(MiB)
    doomed.record_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        del doomed  # A block with a second stream dies during the capture,
        with torch.cuda.stream(side):
            raw(9000)  # and a stream that is not capturing allocates.
        loss = step()
    for _ in range(5):
        batch.normal_()
        graph.replay()
        losses.append(loss.item())
        raw(3 * MiB).fill_(255)
        torch.cuda.empty_cache()
    return losses


def outputs_that_own_no_memory():
    """Servers share one pool among their graphs, and read outputs that they have freed."""
    pool, source, graphs = torch.cuda.graph_pool_handle(), torch.ones(8 * MiB, device="cuda"), []
    for factor in 2, 3:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            scattered = [raw(16 * MiB) for _ in range(4)]
            del scattered[::2]
            output = source * factor
        graphs.append(
            (graph, SimpleNamespace(__cuda_array_interface__=output.__cuda_array_interface__))
        )
        del scattered, output
    seen = []
    for graph, output in graphs:
        torch.cuda.empty_cache()
        graph.replay()
        raw(64 * MiB).fill_(255)
        seen.append(torch.as_tensor(output, device="cuda").unique().tolist())
    assert not heap() or heap().stats().stitched_allocations > 0
    return seen


def idle_memory_changes_sides():
    most = int(torch.cuda.mem_get_info()[0] * 0.6) // GiB * GiB
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        raw(8)
    raw(most)
    with torch.cuda.stream(stream):
        graph.capture_begin()  # Unlike torch.cuda.graph, this does not empty the cache first.
        captured = raw(most)
        captured[:8].fill_(3)
        graph.capture_end()
    graph.replay()
    total = captured[:8].sum().item()
    del graph, captured
    raw(most)
    return total, torch.cuda.memory_stats()["num_ooms"]


def reduce_overhead():
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_container

    # Otherwise Inductor chooses its kernels' shapes by timing them, and each rounds in its own way.
    # Inductor's own flag would not do, since each compilation resets it to this one.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # It would hide stale memory.
    torch._inductor.config.triton.autotune_pointwise = False

    def compiled(function):
        return torch.compile(function, mode="reduce-overhead")

    first, second, losses = network(64), network(64), []
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.05)
    trunk = compiled(lambda batch: first(batch).tanh())
    left = compiled(lambda hidden: second(hidden).square().mean())
    right = compiled(lambda hidden: (hidden.sin() * 2).abs().mean())
    # A new branch after replays makes the graph tree restore a checkpoint of its pool.
    for branch in [left] * 4 + [right] * 4 + [left, right] * 2:
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = branch(trunk(torch.randn(32, 64, device="cuda")))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert get_container(0).tree_manager.debug_checkpointing_counter > 0
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert torch._inductor.config.deterministic
    return losses
