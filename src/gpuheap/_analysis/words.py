"""Phrases that findings and reports share."""

from gpuheap._base.sizes import format_size
from gpuheap._base.text import counted


def in_blocks(nbytes: int, blocks: int) -> str:
    return f"{format_size(nbytes)} in {counted(blocks, 'block')}"
