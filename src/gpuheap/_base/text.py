"""Small pieces of text that messages and reports share."""

from gpuheap._base.sizes import format_size


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def in_blocks(nbytes: int, blocks: int) -> str:
    return f"{format_size(nbytes)} in {counted(blocks, 'block')}"
