"""A made-up recording of any length: training on batches of changing size, with one leak.

It has no `step` rows, so a report must infer the steps.
"""

from pathlib import Path

import numpy
import pyarrow

from gpuheap._base.frames import library_of
from gpuheap.trace.schema import COLUMNS, OP_NAMES, Header, Op, schema_with

LEAK_BYTES = 4096

_TENSORS = 2000  # Of each kind, each from a stack of its own.
_DEPTH = 30
_TORCH = "/env/site-packages/torch"


class _Job:
    def __init__(self, file: pyarrow.ipc.RecordBatchStreamWriter) -> None:
        self.file = file
        self.events = self.blocks = self.stacks = self.live_bytes = self.peak_bytes = 0
        self.random = numpy.random.default_rng(0)

    def define(self, line: int, file: str, function: str, leaves: int) -> numpy.ndarray:
        """Return stacks that share the user's line, a library's frame and a deep trunk."""
        trunk = [("/job/train.py", line, "main"), (file, 1, function)]
        trunk += [("/env/site-packages/models/net.py", n, f"Net{n}.forward") for n in range(_DEPTH)]
        tips = [("/env/site-packages/models/layers.py", n, "Layer.run") for n in range(leaves)]
        rows, first = [], self.stacks + 1
        for depth, (file, line, name) in enumerate(trunk + tips):
            self.stacks += 1
            parent = first + min(depth, len(trunk)) - 1 if depth else None
            place = {"file": file, "line": line, "name": name, "library": library_of(file)}
            rows.append(
                {"time_ns": 0, "op": "frame", "stack": self.stacks, "parent": parent} | place
            )
        self.file.write_batch(pyarrow.RecordBatch.from_pylist(rows, COLUMNS))
        return numpy.arange(self.stacks - leaves, self.stacks) + 1

    def alloc(self, stacks: numpy.ndarray, nbytes: numpy.ndarray) -> tuple[numpy.ndarray, ...]:
        blocks = self.blocks + numpy.arange(len(stacks))
        self.blocks += len(blocks)
        self._write(Op.ALLOC, blocks, nbytes, stacks)
        self.live_bytes += int(nbytes.sum())
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes
            self.row("held", heap=0, device=0, nbytes=self.peak_bytes)
        return blocks, nbytes

    def free(self, allocated: tuple[numpy.ndarray, ...], stacks: numpy.ndarray) -> None:
        blocks, nbytes = (column[::-1] for column in allocated)
        self._write(Op.FREE, blocks, nbytes, stacks)
        self.live_bytes -= int(nbytes.sum())

    def row(self, op: str, **columns: object) -> None:
        row = {"time_ns": self.events * 5000, "op": op} | columns
        self.file.write_batch(pyarrow.RecordBatch.from_pylist([row], COLUMNS))

    def _write(
        self, op: Op, blocks: numpy.ndarray, nbytes: numpy.ndarray, stacks: numpy.ndarray
    ) -> None:
        count = len(blocks)
        zeros = numpy.zeros(count, numpy.int32)
        times = (self.events + numpy.arange(count)) * 5000 + self.random.integers(5000, size=count)
        self.events += count
        columns = {"time_ns": times, "block": blocks, "nbytes": nbytes, "stack": stacks}
        columns |= {"ptr": blocks << 24, "heap": zeros, "device": zeros, "stream": zeros}
        for name, text in {"op": OP_NAMES[op], "library": "torch", "site": "train.py:1"}.items():
            columns[name] = pyarrow.DictionaryArray.from_arrays(zeros, [text])
        arrays = [
            pyarrow.array(columns[field.name]).cast(field.type)
            if field.name in columns
            else pyarrow.nulls(count, field.type)
            for field in COLUMNS
        ]
        self.file.write_batch(pyarrow.record_batch(arrays, schema=COLUMNS))


def write_job(path: Path, events: int) -> int:
    """Write at least that many allocations and frees, and return the peak of live bytes."""
    schema = schema_with(Header(command=("train.py",)))
    options = pyarrow.ipc.IpcWriteOptions(compression="zstd")
    with pyarrow.ipc.new_stream(str(path), schema, options=options) as file:
        job = _Job(file)
        job.row("heap", heap=0, device=0, name="host", nbytes=80 << 30)
        model = job.define(10, f"{_TORCH}/nn/modules/module.py", "Module._apply", _TENSORS)
        forward = job.define(20, f"{_TORCH}/nn/modules/module.py", "Module._call_impl", _TENSORS)
        backward = job.define(21, f"{_TORCH}/_tensor.py", "Tensor.backward", _TENSORS)
        optimizer = job.define(22, f"{_TORCH}/optim/adam.py", "Adam.step", _TENSORS)
        logging = job.define(23, f"{_TORCH}/_tensor.py", "Tensor.clone", 1)
        weights = job.random.integers(1, 4096, _TENSORS) * 512
        job.alloc(model, weights)
        job.alloc(optimizer, 2 * weights)
        while job.events < events:
            activations = job.alloc(forward, weights * job.random.integers(1, 16))
            gradients = job.alloc(backward, weights)
            job.free(activations, backward)
            job.free(job.alloc(optimizer, weights), optimizer)
            job.free(gradients, optimizer)
            job.alloc(logging, numpy.array([LEAK_BYTES]))
        job.row("end")
    return job.peak_bytes
