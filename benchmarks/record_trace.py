"""Records a job of `workloads/` on PyTorch's own allocator, as a trace for `traces/`.

Usage: python -m benchmarks.record_trace JOB FILE.csv.xz
"""

import io
import itertools
import lzma
import sys
from typing import BinaryIO

import torch

from benchmarks.workloads import run_pass
from gpuheap._outputs import Outputs
from gpuheap._outputs.kinds import Kind

HEADER = "op,id,bytes,stream"


def _is_event_trace(file: BinaryIO) -> bool:
    try:
        return lzma.LZMADecompressor().decompress(file.read(2**16)).startswith(HEADER.encode())
    except lzma.LZMAError:
        return False


if __name__ == "__main__":
    job, path = sys.argv[1:]
    output = Outputs().claim("FILE", path, Kind("packed event trace", _is_event_trace))
    torch.cuda.memory._record_memory_history(context=None)
    for seed in range(3):
        run_pass(job, seed)
    ids, streams, next_id = {}, {0: 0}, itertools.count(1)
    packed = io.BytesIO()
    with lzma.open(packed, "wt") as trace:
        print(HEADER, file=trace)
        # A block that another stream used counts as live until that stream was done with it.
        operations = {"alloc": "alloc", "free_completed": "free"}
        for entry in torch.cuda.memory._snapshot()["device_traces"][0]:
            if op := operations.get(entry["action"]):
                if op == "alloc":
                    ids[entry["addr"]] = next(next_id)
                stream = streams.setdefault(entry["stream"], len(streams))
                print(op, ids[entry["addr"]], entry["size"], stream, sep=",", file=trace)
    output.write(packed.getvalue())
