"""Records a job of workloads.py on PyTorch's own allocator, as a trace for `traces/`.

Usage: python -m benchmarks.record_trace JOB FILE.csv.xz
"""

import itertools
import lzma
import sys

import torch

from benchmarks.jobs import run_pass

if __name__ == "__main__":
    job, path = sys.argv[1:]
    torch.cuda.memory._record_memory_history(context=None)
    run_pass(job)
    ids, streams, next_id = {}, {0: 0}, itertools.count(1)
    with lzma.open(path, "wt") as trace:
        print("op,id,bytes,stream", file=trace)
        # A block that another stream used counts as live until that stream was done with it.
        operations = {"alloc": "alloc", "free_completed": "free"}
        for entry in torch.cuda.memory._snapshot()["device_traces"][0]:
            if op := operations.get(entry["action"]):
                if op == "alloc":
                    ids[entry["addr"]] = next(next_id)
                stream = streams.setdefault(entry["stream"], len(streams))
                print(op, ids[entry["addr"]], entry["size"], stream, sep=",", file=trace)
