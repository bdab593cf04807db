"""The values in a table's cells. A number that could be read two ways is refused."""

import re
from decimal import Decimal

from gpuheap._base.sizes import LARGEST_SIZE
from gpuheap.trace.events import TraceError

LONGEST_CELL = 256

_DECIMAL = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]{1,2})?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,'\u2019_\s])[0-9]{3}(?:\1[0-9]{3})*")
_GROUP_OR_FRACTION = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def read_text(cell: str, column: str, line: int) -> str:
    if not cell:
        raise TraceError(f"The {column!r} cell is empty.", line)
    if len(cell) > LONGEST_CELL:
        raise TraceError(f"The {column!r} cell is over {LONGEST_CELL} characters long.", line)
    return cell


def read_integer(cell: str, column: str, line: int) -> int:
    text = read_text(cell, column, line)
    if text.isdecimal():
        return int(text)
    try:
        return _read_formatted(text)
    except ValueError as cause:
        raise TraceError(
            f"{text!r} in the column {column!r} {cause}. Write plain digits.", line
        ) from None


def read_size(cell: str, column: str, line: int) -> int:
    nbytes = read_integer(cell, column, line)
    if nbytes < 0:
        raise TraceError(f"The size {nbytes} is negative.", line)
    if nbytes > LARGEST_SIZE:
        raise TraceError(f"The size {nbytes} is too large for any device.", line)
    return nbytes


def _read_formatted(text: str) -> int:
    if _GROUP_OR_FRACTION.fullmatch(text):
        raise ValueError("is ambiguous: its mark may be a decimal point or group thousands")
    if grouped := _GROUPED.fullmatch(text):
        return int(text.replace(grouped[1], ""))
    if _DECIMAL.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if number == int(number):
            if int(number.as_tuple().exponent) > 0:
                raise ValueError("lacks its last digits, as if a spreadsheet had rounded it")
            return int(number)
    raise ValueError("is not a whole number")
