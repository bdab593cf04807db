"""What a run's heaps did, told once the program has ended."""

from collections.abc import Iterator
from operator import attrgetter

from gpuheap.cli.output import Output
from gpuheap.cli.terminal import counted, say
from gpuheap.cli.usage import Usage
from gpuheap.runlog import HeapRecord, RunLog

_MOST_LISTED = 8


def report(log: RunLog, driver: str, returncode: int, output: Output) -> None:
    total = Usage.total(map(Usage.of, log.heaps))
    for line in _describe(log, driver, total):
        say(line)
    output.write_json(
        driver,
        total,
        returncode=returncode,
        heaps=[_heap_fields(heap) for heap in log.heaps],
        notes=log.notes,
    )


def _describe(log: RunLog, driver: str, total: Usage) -> Iterator[str]:
    if not log.heaps:
        yield f"Nothing used the heap.{'' if log.notes else _likely_reasons(driver)}"
    elif len(log.heaps) == 1:
        yield str(total)
    else:
        yield f"{total}, summed over {len(log.heaps):,} heaps:"
        largest_first = sorted(log.heaps, key=attrgetter("peak_held_bytes"), reverse=True)
        yield from _bounded(
            [f"  {_name(heap)}: {Usage.of(heap)}" for heap in largest_first], "heap"
        )
    yield from _bounded(log.notes, "note")


def _likely_reasons(driver: str) -> str:
    if driver == "host":
        return " On the host driver, only calls to gpuheap's own API reach it."
    return (
        " Perhaps the program allocated no GPU memory, used a library other than PyTorch for it, "
        "or ran Python with -E, -I, -S or a PYTHONPATH of its own."
    )


def _bounded(lines: list[str], noun: str) -> Iterator[str]:
    yield from lines[:_MOST_LISTED]
    if left_out := len(lines[_MOST_LISTED:]):
        yield f"  and {counted(left_out, f'more {noun}')}; --json lists them all."


def _name(heap: HeapRecord) -> str:
    return f"process {heap.pid}, {heap.driver}:{heap.device}{'' if heap.shared else ', private'}"


def _heap_fields(heap: HeapRecord) -> dict[str, object]:
    identity = {
        "pid": heap.pid,
        "driver": heap.driver,
        "device": heap.device,
        "shared": heap.shared,
    }
    return identity | Usage.of(heap)._asdict()
