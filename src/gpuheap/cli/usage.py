"""The figures that every command reports."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuheap._base.runlog import HeapRecord
from gpuheap._base.sizes import format_size
from gpuheap._base.stats import Stats
from gpuheap._base.text import counted


class Usage(NamedTuple):
    allocations: int = 0
    peak_live_bytes: int = 0
    peak_held_bytes: int = 0
    stitched_allocations: int = 0

    @classmethod
    def of(cls, source: Stats | HeapRecord) -> "Usage":
        return cls(*(getattr(source, field) for field in cls._fields))

    @classmethod
    def total(cls, parts: Iterable["Usage"]) -> "Usage":
        """Peaks are added too, which gives what the heaps need if they peak together."""
        return cls(*map(sum, zip(*parts, strict=True)))

    def __str__(self) -> str:
        live, held = self.peak_live_bytes, self.peak_held_bytes
        ratio = f" ({held / live:.3f} times live)" if live else ""
        return (
            f"{counted(self.allocations, 'allocation')}, peak live {format_size(live)}, "
            f"peak held {format_size(held)}{ratio}"
        )
