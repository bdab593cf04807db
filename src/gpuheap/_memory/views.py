"""Typed views of buffers, which other libraries take as arrays with no copy."""

import math
from typing import Any, NoReturn

from gpuheap import _core
from gpuheap._memory.layouts import element_type, layout_in
from gpuheap.errors import InvalidArgumentError

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_UNORDERED, _LEGACY_STREAM = -1, 1


class View:
    """A buffer's memory with a type and a shape. Made by `Buffer.view`.

    It keeps the memory from reuse, and so does every array made from it.
    """

    def __init__(self, buffer: _core.Buffer, claim: _core.Claim, dtype: Any, shape: Any) -> None:
        self._element = element_type(dtype)
        self._layout = layout_in(buffer, self._element, shape)
        self._claim = claim
        self._ptr = buffer.ptr
        self._device = buffer.device
        self._on_gpu = claim.driver == "cuda"

    @property
    def ptr(self) -> int:
        return self._ptr

    @property
    def device(self) -> int:
        return self._device

    @property
    def dtype(self) -> str:
        return self._element.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return tuple(stride * self._element.size for stride in self._layout.strides)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self._element.size

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CUDA, self._device) if self._on_gpu else (_DLPACK_CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Return a capsule, after ordering the consumer's `stream` behind the buffer's."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("A view is never copied. Use the buffer's copy_from() or download().")
        self._lend_to(stream)
        bits = 8 * self._element.size
        tensor = self._claim.as_tensor(self._ptr, *self._layout, self._element.dlpack_code, bits)
        return tensor.__dlpack__(max_version=max_version and tuple(max_version))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._on_gpu:
            raise AttributeError("A view on the host driver has NumPy's array interface instead.")
        return self._array_interface() | {"stream": self._claim.lend_to_any_stream()}

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self._on_gpu:
            raise AttributeError("A view on a GPU has the CUDA array interface instead.")
        self._claim.lend_to_this_thread()
        return self._array_interface()

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        # NumPy gets here only on a GPU, and would otherwise wrap the view as one object.
        raise TypeError("NumPy cannot read a GPU's memory. Use the buffer's download().")

    def __repr__(self) -> str:
        return f"<gpuheap.View of {self.dtype} {self.shape} at {self._ptr:#x}>"

    def _lend_to(self, stream: Any) -> None:
        if stream is None and not self._on_gpu:
            self._claim.lend_to_this_thread()
        elif stream == _UNORDERED:
            self._claim.lend_to_any_stream()
        elif stream == 0:
            raise InvalidArgumentError("DLPack forbids stream 0. The default stream is None or 1.")
        else:
            self._claim.lend_to(_LEGACY_STREAM if stream is None else stream)

    def _array_interface(self) -> dict[str, Any]:
        if self._element.typestr is None:
            raise InvalidArgumentError(f"The array interface lacks {self.dtype}. Use DLPack.")
        row = math.prod(self.shape[1:])
        packed = not self.shape or self.shape[0] <= 1 or self._layout.strides[0] == row
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self._element.typestr,
            "data": (self._ptr if self.nbytes or not self._on_gpu else 0, False),
            "strides": None if packed else self.strides,
        }
