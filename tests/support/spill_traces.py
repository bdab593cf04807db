"""Replaying what real jobs ask of a GPU on the host driver, and counting what would cross the link.

`tools/record_spill_traces.py` writes the traces, and says what their lines mean.
"""

import functools
import lzma
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import gpuheap
from gpuheap import _core

TRACES = Path(__file__).parents[1] / "spilling" / "traces"
SPIKE = 8  # The number of the one step that needs more.
PASSES = {"stream": 1, "multiply": 8}
COST_OF_MOVING = 1.3  # In passes. A move also maps pages, and stops the device.

Line = tuple[str, list[int]]


@dataclass
class Counts:
    """Of one step, in bytes."""

    streamed_in_place: int = 0
    multiplied_in_place: int = 0
    multiplied: int = 0
    moved: int = 0
    spilled_state: int = 0  # This and the next are as of the step's end.
    spilled: int = 0

    @property
    def cost(self) -> float:
        in_place = self.streamed_in_place + PASSES["multiply"] * self.multiplied_in_place
        return in_place + COST_OF_MOVING * self.moved


@functools.cache
def steps_of(job: str) -> list[list[Line]]:
    steps = lzma.decompress((TRACES / f"{job}.xz").read_bytes()).decode().split("step\n")[:-1]
    split = (map(str.split, step.splitlines()) for step in steps)
    return [[(kind, [*map(int, numbers)]) for kind, *numbers in lines] for lines in split]


@functools.cache
def peaks_of(job: str) -> list[int]:
    sizes, live, peaks = {}, 0, []
    for step in steps_of(job):
        peaks.append(live)
        for kind, numbers in step:
            if kind == "allocate":
                sizes[numbers[0]] = numbers[1]
                live += numbers[1]
                peaks[-1] = max(peaks[-1], live)
            elif kind == "free":
                live -= sizes[numbers[0]]
    return peaks


def run(steps: list[list[Line]], limit: int, uses_of_a_rare_block: int = 0) -> list[Counts]:
    """Replay on a heap that spills. All the steps follow each use of the rare block.

    Spilling breaks ties by address, and only a new process is given its addresses in a fixed order.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_run_here, steps, limit, uses_of_a_rare_block).result()


def _run_here(steps: list[list[Line]], limit: int, uses_of_a_rare_block: int) -> list[Counts]:
    with TemporaryDirectory() as root:
        # No block is ever touched, so this machine need not have the memory.
        Path(root, "proc").mkdir()
        Path(root, "proc/meminfo").write_text(f"MemAvailable: {64 << 20} kB\n")
        _core.read_host_room_from(root)
        with gpuheap.Heap(driver="host", limit=limit, spill="8GiB") as heap:
            rare = heap.alloc("32MiB") if uses_of_a_rare_block else None
            for _ in range(uses_of_a_rare_block or 1):
                if rare is not None:
                    _core.note_work([rare.ptr], 1)
                counts = replay(steps, heap)
            heap.validate()
            assert heap.stats().peak_held_bytes <= limit
    return counts


def replay(steps: list[list[Line]], heap: gpuheap.Heap) -> list[Counts]:
    _core.stop_spill_clock(heap)  # A stall of this machine would look like a pause in the job.
    blocks: dict[int, gpuheap.Buffer] = {}
    return [_replay_step(step, heap, blocks) for step in steps]


def _replay_step(step: list[Line], heap: gpuheap.Heap, blocks: dict[int, gpuheap.Buffer]) -> Counts:
    def spilled(numbers: list[int]) -> int:
        return sum(_core.spilled_bytes_of(heap, blocks[number].ptr) for number in numbers)

    counts, before = Counts(), heap.stats()
    for kind, numbers in step:
        if kind in PASSES:
            _core.note_work([blocks[number].ptr for number in numbers], PASSES[kind])
        match kind:
            case "allocate":
                blocks[numbers[0]] = heap.alloc(numbers[1])
            case "free":
                blocks.pop(numbers[0]).free()
            case "stream":
                counts.streamed_in_place += spilled(numbers)
            case "multiply":
                counts.multiplied_in_place += spilled(numbers)
                counts.multiplied += sum(blocks[number].nbytes for number in numbers)
            case "state":
                counts.spilled_state = spilled(numbers)
    after = heap.stats()
    counts.moved, counts.spilled = after.moved_bytes - before.moved_bytes, after.spilled_bytes
    return counts
