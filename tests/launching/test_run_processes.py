"""Every process of a job gets a heap of its own, and one summary covers them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import MiB

# Each of two fills more than half of the limit, so they cannot be sharing it.
CHILDREN = """
    import multiprocessing, subprocess, sys
    import numpy as np

    def work():
        assert np.ones(40 << 20, "u1").all() and "mine" in sys.modules["sitecustomize"].__file__

    if __name__ == "__main__":
        kept = np.ones(40 << 20, "u1")
        if sys.argv[1] == "subprocess":
            sys.exit(subprocess.call([sys.executable, "-c", "import main; main.work()"]))
        child = multiprocessing.get_context(sys.argv[1]).Process(target=work)
        child.start(), child.join()
        sys.exit(child.exitcode)
"""

RANK = """
    import numpy as np, torch, torch.distributed as job

    job.init_process_group("gloo")
    array = np.ones((job.get_rank() + 1) * (4 << 20), "f4")
    job.all_reduce(torch.from_numpy(array[:1000]))
    assert array[0] == 2
    job.destroy_process_group()
"""


@pytest.mark.parametrize("method", ["subprocess", "spawn", "fork", "forkserver"])
def test_child_has_its_own_heap_and_limit(gpuheap, write, monkeypatch, tmp_path, method):
    write("mine/sitecustomize.py", "")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "mine"), prepend=os.pathsep)
    options = "--numpy", "--limit", "64MiB", "--json", "-"
    result = gpuheap("run", *options, write("main.py", CHILDREN), method)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    busy = [heap for heap in report["heaps"] if heap["peak_live_bytes"] >= 40 * MiB]
    assert len({heap["pid"] for heap in busy}) == 2
    assert report["libraries"]["numpy"]["peak_live_bytes"] == report["peak_live_bytes"] >= 80 * MiB


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({}, None),
        ({"RANK": "3", "SLURM_PROCID": "0"}, 3),
        ({"OMPI_COMM_WORLD_RANK": "0"}, 0),
        ({"RANK": "../first", "SLURM_PROCID": "12"}, 12),
    ],
    ids=str,
)
def test_process_is_named_by_host_rank_and_id(gpuheap, write, variables, rank):
    program = """
        import os, gpuheap
        gpuheap.heap().alloc(1)
        print(os.getpid(), *os.listdir(os.environ["GPUHEAP_RUN_DIRECTORY"]))
    """
    script = write("main.py", program)
    result = gpuheap("run", "--json", "out.json", script, env=os.environ | variables)
    pid, file = result.stdout.split()
    (heap,) = json.loads(Path("out.json").read_text())["heaps"]
    assert (heap["host"], heap["rank"], heap["pid"]) == (socket.gethostname(), rank, int(pid))
    assert f"{heap['host']}{'' if rank is None else f'-rank{rank}'}-pid{pid}" in file


@pytest.fixture
def torchrun(monkeypatch):
    if subprocess.call([sys.executable, "-c", "import torch"], stderr=subprocess.DEVNULL):
        pytest.skip("needs PyTorch: `make test-torchrun` installs it")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return ["--", *launcher, "--master-addr", "127.0.0.1", "--master-port", port]


def peaks_by_rank(report):
    ranks = [heap for heap in report["heaps"] if heap["rank"] is not None]
    return {heap["rank"]: heap["peak_live_bytes"] // MiB for heap in ranks}


def test_torchrun_ranks_allocate_from_their_own_heaps(gpuheap, write, torchrun):
    job = [*torchrun, "--nproc-per-node", "2", write("rank.py", RANK)]
    result = gpuheap("run", "--numpy", "--json", "-", *job)
    assert result.returncode == 0, result.stderr
    assert peaks_by_rank(json.loads(result.stdout)) == {0: 16, 1: 32}
    assert "  rank 1, process" in result.stderr


def test_torchrun_nodes_each_report_their_own_ranks(start, write, torchrun):
    script, command = write("rank.py", RANK), ["run", "--numpy", "--json", "-", *torchrun]
    nodes = [start(*command, "--nnodes", "2", "--node-rank", node, script) for node in "01"]
    reports = [json.loads(node.communicate()[0]) for node in nodes]
    assert [report["returncode"] for report in reports] == [0, 0]
    assert list(map(peaks_by_rank, reports)) == [{0: 16}, {1: 32}]
