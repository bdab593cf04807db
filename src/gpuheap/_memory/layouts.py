"""How the elements of a view lie in a buffer."""

import math
import operator
from typing import Any, NamedTuple

from gpuheap import _core
from gpuheap.errors import InvalidArgumentError

_DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DLPACK_BFLOAT = 4
_MOST_DIMENSIONS = 64  # As in NumPy.


class ElementType(NamedTuple):
    name: str
    size: int
    dlpack_code: int
    typestr: str | None  # The name in the array interfaces, or None for a type that they lack.


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.


def element_type(dtype: Any) -> ElementType:
    """Read anything that NumPy reads as a type, a type of PyTorch's, or "bfloat16"."""
    import numpy  # It is imported late, since it takes longer to import than gpuheap.

    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if getattr(dtype, "__name__", str(dtype)) == "bfloat16":
        return ElementType("bfloat16", 2, _DLPACK_BFLOAT, None)
    try:
        known = None if dtype is None else numpy.dtype(dtype)
    except (TypeError, ValueError):
        known = None
    if known is None or known.kind not in _DLPACK_CODES or known.char in "gG" or not known.isnative:
        raise InvalidArgumentError(
            f"A view cannot have the type {dtype!r}. Use a boolean, integer, floating-point or "
            "complex type of this machine's byte order, such as 'float32'."
        )
    return ElementType(known.name, known.itemsize, _DLPACK_CODES[known.kind], known.str)


def layout_in(buffer: _core.Buffer, element: ElementType, shape: Any) -> Layout:
    """Lay a shape out in C order. In a pitched buffer its first axis counts the rows."""
    if buffer.ptr % element.size:
        raise InvalidArgumentError(
            f"{element.name} needs an address that is a multiple of {element.size}, and the "
            f"buffer starts at {buffer.ptr:#x}."
        )
    if buffer.pitch is None or buffer.width_bytes is None or buffer.height is None:
        return _packed(
            _read_shape(-1 if shape is None else shape), element, buffer.nbytes, "buffer"
        )

    rows, *rest = _read_shape((-1, -1) if shape is None else shape) or (1,)
    rows = buffer.height if rows == -1 else rows
    if not 0 <= rows <= buffer.height:
        raise InvalidArgumentError(
            f"The first axis of the shape {shape} counts rows, and the buffer has {buffer.height}."
        )
    row = _packed(tuple(rest), element, buffer.width_bytes, "row")
    return Layout((rows, *row.shape), (buffer.pitch // element.size, *row.strides))


def _read_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if hasattr(shape, "__len__") else [shape]))
    except TypeError:
        raise InvalidArgumentError(f"A shape is one or more integers, not {shape!r}.") from None
    if len(lengths) > _MOST_DIMENSIONS:
        raise InvalidArgumentError(f"A shape has at most {_MOST_DIMENSIONS} axes.")
    return lengths


def _packed(shape: tuple[int, ...], element: ElementType, room: int, what: str) -> Layout:
    if shape.count(-1) > 1 or min(shape, default=0) < -1:
        raise InvalidArgumentError(f"The shape {shape} has a negative length, other than one -1.")
    if -1 in shape:
        unit = -math.prod(shape) * element.size
        if unit == 0 or room % unit:
            raise InvalidArgumentError(
                f"The {what}'s {room} bytes do not divide into {element.name} of shape {shape}."
            )
        shape = tuple(room // unit if length == -1 else length for length in shape)
    # An empty axis must not let the others grow past what an address can count.
    needed = math.prod(shape) * element.size
    if needed > room or math.prod(filter(None, shape)) > 2**58:
        raise InvalidArgumentError(
            f"{element.name} of shape {shape} takes {needed} bytes, and the {what} has {room}."
        )
    return Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
