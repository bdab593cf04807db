"""Copies and blocks that a program could do without."""

from gpuheap._analysis.findings import Finding, Mention
from gpuheap._base.sizes import format_size
from gpuheap._base.text import counted, in_blocks
from gpuheap._checking.evidence import Tally

# What was seen, and the remedy.
_COPIES = {
    "repeated-upload": (
        "The same bytes were uploaded again",
        "Upload them once, and keep them on the device.",
    ),
    "constant-upload": (
        "A constant was built on the host and uploaded",
        "Fill the memory on the device.",
    ),
    "round-trip": (
        "Data went down to the host and back up unchanged",
        "Keep it on the device, or copy it there.",
    ),
    "pageable-copy": (
        "An asynchronous copy used pageable memory, and so held up the host",
        "Pin the host's side.",
    ),
}
_FEWEST_REPEATS = 2


def finding(tally: Tally) -> Finding | None:
    if tally.block is not None:
        message = f"Nothing ever used {in_blocks(tally.total_bytes, tally.blocks)}. Do without it."
        site = tally.block.allocated_at
        return Finding("unused", "advice", message, tally.total_bytes, site, repeats=tally.blocks)
    if tally.what == "repeated-upload" and tally.sightings < _FEWEST_REPEATS:
        return None
    seen, remedy = _COPIES[tally.what]
    cost = f"{format_size(tally.total_bytes)}, {tally.nanoseconds / 1e6:,.3f} ms"
    download = tally.earlier and tally.earlier.site
    return Finding(
        kind="needless-copy",
        severity="advice",
        message=f"{seen} ({counted(tally.sightings, 'time')}, {cost}). {remedy}",
        nbytes=tally.total_bytes,
        allocated_at=tally.culprit and tally.culprit.site,
        variety=tally.what,
        repeats=tally.sightings,
        trail=(Mention("downloaded", download),) if download else (),
        seconds=tally.nanoseconds / 1e9,
    )
