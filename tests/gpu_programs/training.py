import os
import random
import threading

import torch
import torch.distributed as dist
from gpu_programs.common import heap, network, raw, scatter_free_memory, stall

from support import MiB


def changing_shapes():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    random.seed(0)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 3).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for step in range(25):
        batch = torch.randn(32, random.randint(16, 64 + 24 * step), 256, device="cuda")
        loss = (model(batch) - batch.roll(1, 1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item().hex())
    if heap():
        heap().validate()
        assert heap().stats().stitched_allocations > 0
    return losses


def compiled():
    # Or each process could choose other kernels for its sums.
    model = torch.compile(network(), dynamic=True, options={"deterministic": True})
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for rows in range(33, 400, 41):
        batch = torch.randn(rows, 256, device="cuda")
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item().hex())
    return losses


def prefetches_on_a_second_stream():
    model, main, side = network(), torch.cuda.current_stream(), torch.cuda.Stream()
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    data = torch.randn(4096, 256).pin_memory()
    for rows in range(100, 4096, 97):
        with torch.cuda.stream(side):
            batch = data[:rows].to("cuda", non_blocking=True).tanh()
        main.wait_stream(side)
        batch.record_stream(main)
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [loss.item().hex() for loss in losses]


def profiled():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss = model(torch.randn(128, 256, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item().hex()

    losses = [step() for _ in range(5)]
    with torch.profiler.profile() as profile:
        losses += [step() for _ in range(5)]
    losses += [step() for _ in range(5)]
    assert torch.autograd.DeviceType.CUDA in {event.device_type for event in profile.events()}
    return losses


def mapping_calls_of_a_fixed_loop():
    import torchvision

    model = torchvision.models.resnet18().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    calls = []
    for _ in range(15):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(torch.randn(48, 3, 200, 200, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        calls.append(heap().stats().mapping_calls)
    return calls


def cudnn_benchmark():
    torch.backends.cudnn.benchmark = True
    convolution = torch.nn.Conv2d(16, 32, 3, padding=1, bias=False).cuda()
    convolution.weight.data = torch.randint(-2, 3, convolution.weight.shape).float().cuda()
    sums = []
    for side in 24, 40:  # Small integers, so that every algorithm gives the same sums.
        images = torch.randint(-2, 3, (8, 16, side, side)).float().cuda().requires_grad_()
        output = convolution(images)
        output.sum().backward()
        sums += [tensor.round().double().abs().sum().item() for tensor in (output, images.grad)]
    return sums


def record_stream():
    side, pool, sums = torch.cuda.Stream(), torch.cuda.MemPool(), []

    def read_on_the_side():
        tensor = torch.ones(4 * MiB, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            stall()
            total = tensor.sum()
        tensor.record_stream(side)
        del tensor
        overwriters = [torch.zeros(4 * MiB, device="cuda") for _ in range(3)]
        torch.cuda.synchronize()
        sums.append([total.item(), len(overwriters)])

    for _ in range(2):  # Loading the kernels makes the first turn wait.
        read_on_the_side()
        with torch.cuda.use_mem_pool(pool):
            read_on_the_side()
    return sums


def third_stream_without_record_stream():
    """Safe with PyTorch's allocator, which gives a stream's memory to that stream alone."""
    main, producer, third = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    sums = []
    for _ in range(2):
        torch.cuda.empty_cache()
        with torch.cuda.stream(producer):
            tensor = torch.ones(16 * MiB, device="cuda")
        producer.synchronize()
        stall()
        total = tensor.sum()
        del tensor
        with torch.cuda.stream(third):
            torch.zeros(16 * MiB, device="cuda")
        main.synchronize()
        sums.append(total.item())
    return sums


def threads_and_streams():
    def work(number):
        generator = random.Random(number)
        with torch.cuda.stream(torch.cuda.Stream()):
            live, wrong = [], torch.zeros((), dtype=torch.int64, device="cuda")
            for turn in range(1500):
                size = int(2 ** generator.uniform(2, 23))
                live.append((torch.full((size,), turn, dtype=torch.int32, device="cuda"), turn))
                if len(live) > 10:
                    tensor, value = live.pop(generator.randrange(len(live)))
                    wrong += (tensor != value).sum()
                if turn % 500 == 499:
                    torch.cuda.empty_cache()
            mistakes[number] = wrong.item()

    mistakes = [None] * 6
    threads = [threading.Thread(target=work, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    heap().validate()
    return mistakes


def nccl():
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    survivors = scatter_free_memory(4, 8 * MiB)
    values = torch.ones(6 * MiB, device="cuda")
    gathered = torch.empty_like(values)
    # With one rank, only a scaled sum runs a kernel.
    dist.all_reduce(values, op=dist._make_nccl_premul_sum(2.0), async_op=True).wait()
    dist.all_gather_into_tensor(gathered, values)
    model = torch.nn.parallel.DistributedDataParallel(network())
    for _ in range(3):
        model(torch.randn(8, 256, device="cuda")).sum().backward()
    result = gathered.sum().item(), model.module[0].weight.grad.sum().item(), len(survivors)
    dist.destroy_process_group()
    return result


def forks_before_using_the_gpu():
    if os.fork() == 0:
        os._exit(int(torch.ones(7, device="cuda").sum().item()))
    child = os.waitstatus_to_exitcode(os.wait()[1])
    kept = raw(MiB)
    loader = torch.utils.data.DataLoader(range(8), num_workers=2, multiprocessing_context="fork")
    return child, sum(batch.cuda().item() for batch in loader), kept.numel()


def hides_the_gpu():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return torch.cuda.is_available()


def installs_late():
    import warnings

    import gpuheap

    early = torch.ones(MiB, device="cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gpuheap.install()
    total = (early + 1).sum().item()
    del early
    return total, str(caught[0].message), torch.cuda.memory_allocated()
