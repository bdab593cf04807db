"""Sizes and limits as people write them."""

import operator
import re
from typing import NamedTuple, SupportsIndex

from gpuheap.errors import InvalidArgumentError

Size = SupportsIndex | str

LARGEST_SIZE = 2**62

_PREFIXES = "kmgtp"
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate(_PREFIXES, start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_QUANTITY = r"\s*(?=\.?[0-9])([0-9]{0,40})(?:\.([0-9]{0,40}))?\s*([a-z]*|%)\s*"


class Limit(NamedTuple):
    """A cap on held bytes: absolute, a share of the device, or neither."""

    nbytes: int | None = None
    share: float | None = None


def parse_size(size: Size) -> int:
    """Return the bytes in an integer, or in text such as "8GiB", "512 MB" or "1.5g"."""
    nbytes = _parse_text(size) if isinstance(size, str) else _parse_integer(size)
    if nbytes < 0:
        raise InvalidArgumentError(f"A size cannot be negative, but this one is {nbytes}.")
    if nbytes > LARGEST_SIZE:
        raise InvalidArgumentError("A size above 2**62 bytes is too large for any device.")
    return nbytes


def parse_limit(limit: Size | None) -> Limit:
    """Read a limit: a size, a share of the device such as "80%", or None for no limit."""
    if limit is None:
        return Limit()
    if isinstance(limit, str) and limit.rstrip().endswith("%"):
        digits, scale, _ = _split_quantity(limit)
        if not 0 < digits <= 100 * scale:
            raise InvalidArgumentError(f"A limit must be above 0% and at most 100%, not {limit!r}.")
        return Limit(share=digits / (100 * scale))
    nbytes = parse_size(limit)
    if nbytes == 0:
        raise InvalidArgumentError("A limit of 0 bytes allows nothing. Leave it out for no limit.")
    return Limit(nbytes=nbytes)


def format_size(nbytes: int) -> str:
    """Write a size for people, such as "1.5 GiB"."""
    power = min((nbytes.bit_length() - 1) // 10, len(_PREFIXES))
    if power < 1:
        return f"{nbytes} B"
    return f"{nbytes / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"


def _parse_integer(size: SupportsIndex) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise InvalidArgumentError(
            f"A size is an integer or text such as '8GiB', not the {type(size).__name__} {size!r}."
        )
    return operator.index(size)


def _parse_text(text: str) -> int:
    digits, scale, unit = _split_quantity(text)
    if unit not in _UNITS:
        raise InvalidArgumentError(
            f"Unknown unit {unit!r} in the size {text!r}. Use B, KiB, MiB, GiB, TiB, kB, MB, GB "
            "or TB."
        )
    if _UNITS[unit] == 1 and digits % scale:
        raise InvalidArgumentError(f"{text!r} is no whole number of bytes. Is a unit missing?")
    return digits * _UNITS[unit] // scale


def _split_quantity(text: str) -> tuple[int, int, str]:
    """Return (digits, scale, unit): the number is digits / scale, kept exact."""
    match = re.fullmatch(_QUANTITY, text.lower())
    if match is None:
        raise InvalidArgumentError(
            f"Cannot read {text!r} as a size. Write it like 4096, '512 MB' or '1.5GiB'."
        )
    whole, fraction, unit = match.groups(default="")
    return int(whole + fraction), 10 ** len(fraction), unit
