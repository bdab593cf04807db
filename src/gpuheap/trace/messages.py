"""The sizes that an Arrow stream's messages declare, checked before Arrow acts on them.

Arrow allocates whatever a message asks for, and a kilobyte of zstd unpacks to 32 MiB. Its Python
API tells no size beforehand, so these few fields of Message.fbs are read here.
"""

import contextlib
import io
import struct
from typing import NamedTuple

from gpuheap._base.sizes import format_size
from gpuheap.trace.magic import STREAM_MAGIC

LARGEST_BATCH = 128 << 20  # With its dictionaries, packed or unpacked. Ours have about 5 MiB.

_PREFIX = struct.Struct("<4sI")
_BUFFER = struct.Struct("<QQ")
_V5 = 4
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
# The places of fields in their tables.
_VERSION, _KIND, _CONTENT, _BODY_LENGTH = range(4)
_DICTIONARY_DATA, _IS_DELTA = 1, 2
_ROWS, _BUFFERS, _COMPRESSION = 0, 2, 3
_FEWEST_BYTES_A_ROW = 64


class Unreadable(Exception):
    """Its text completes the words "The file is"."""


class CheckedStream(io.RawIOBase):
    """Passes a file on to Arrow, each message only once its sizes are found to be within bounds."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.unpacked_bytes = 0
        self._file = file
        self._batch_began_at = 0
        self._within_batch = False  # Its dictionaries have come, and its rows have not.
        self._message = io.BytesIO()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        if (data := self._message.read(size)) or size == 0:
            return data
        self._message = io.BytesIO(self._next_message())
        return self._message.read(size)

    def _next_message(self) -> bytes:
        try:
            if self._within_batch and not self._file.peek(1):
                raise Unreadable("cut short")
            if (head := _read_head(self._file)) is None:
                return b""
            body = _read_exactly(self._file, head.body_length)
            self.unpacked_bytes += _unpacked_size(head, body)
        except struct.error:
            raise Unreadable("damaged: a batch's description is garbled") from None
        _check_size(self.unpacked_bytes - self._batch_began_at)
        self._within_batch = head.kind == _DICTIONARY_BATCH
        if head.kind == _RECORD_BATCH:
            self._batch_began_at = self.unpacked_bytes
        return head.raw + body


def count_rows(file: io.BufferedReader) -> int:
    """Add up the rows that a seekable file declares before any damage, and unpack nothing."""
    rows, position = 0, file.tell()
    file.seek(0)
    with contextlib.suppress(Unreadable, struct.error, OSError):
        while head := _read_head(file):
            if head.kind == _RECORD_BATCH:
                rows_of_batch = head.message.table(_CONTENT).number(_ROWS, "<Q")
                _check_size(rows_of_batch * _FEWEST_BYTES_A_ROW)
                rows += rows_of_batch
            file.seek(head.body_length, io.SEEK_CUR)
    file.seek(position)
    return rows


class _Table:
    """A table of FlatBuffers. Raises struct.error for a position outside the data."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._start = pointer + struct.unpack_from("<I", data, pointer)[0]
        index = self._start - struct.unpack_from("<i", data, self._start)[0]
        (index_length,) = struct.unpack_from("<H", data, index)
        # Those of the first four fields. The index may end before them, and 0 is for one left out.
        offsets = data[index + 4 : index + min(index_length, 12)].ljust(8, b"\0")
        self._offsets: tuple[int, ...] = struct.unpack("<4H", offsets)

    def has(self, field: int) -> bool:
        return self._offsets[field] > 0

    def number(self, field: int, layout: str) -> int:
        offset = self._offsets[field]
        return offset and int(struct.unpack_from(layout, self._data, self._start + offset)[0])

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._start + self._offsets[field])

    def buffers(self, field: int) -> list[tuple[int, int]]:
        vector = self._start + self._offsets[field] + self.number(field, "<I")
        length = struct.unpack_from("<I", self._data, vector)[0] * _BUFFER.size
        return list(_BUFFER.iter_unpack(self._data[vector + 4 : vector + 4 + length]))


class _Head(NamedTuple):
    """All of a message but its body."""

    raw: bytes
    kind: int
    message: _Table
    body_length: int


def _read_head(file: io.BufferedReader) -> _Head | None:
    """Return None at the end of the stream."""
    if not file.peek(1):
        return None
    prefix = _read_exactly(file, _PREFIX.size)
    magic, length = _PREFIX.unpack(prefix)
    if magic != STREAM_MAGIC:
        raise Unreadable("damaged: other data stands where a batch should begin")
    if length == 0:
        return None
    metadata = _read_exactly(file, _check_size(length))
    message = _Table(metadata, 0)
    # Earlier versions declare their compression elsewhere.
    if message.number(_VERSION, "<h") != _V5:
        raise Unreadable("damaged: a batch is not in version 5 of Arrow's format")
    body_length = _check_size(message.number(_BODY_LENGTH, "<Q"))
    kind = message.number(_KIND, "<B")
    return _Head(prefix + metadata, kind, message, body_length)


def _unpacked_size(head: _Head, body: bytes) -> int:
    batch = head.message.table(_CONTENT)
    if head.kind == _DICTIONARY_BATCH:
        if batch.number(_IS_DELTA, "<B"):
            raise Unreadable("damaged: a batch extends the dictionary of another")
        batch = batch.table(_DICTIONARY_DATA)
    elif head.kind != _RECORD_BATCH:
        return 0
    buffers = batch.buffers(_BUFFERS)
    if not batch.has(_COMPRESSION):
        return sum(length for _, length in buffers)
    # A compressed buffer begins with its unpacked length, or with -1 if it is stored as it is.
    return sum(
        max(length, struct.unpack_from("<q", body, min(start, len(body)))[0])
        for start, length in buffers
        if length
    )


def _check_size(nbytes: int) -> int:
    if nbytes > LARGEST_BATCH:
        raise Unreadable(
            f"damaged: a batch declares {format_size(nbytes)}, and the limit is "
            f"{format_size(LARGEST_BATCH)}"
        )
    return nbytes


def _read_exactly(file: io.BufferedReader, length: int) -> bytes:
    if len(data := file.read(length)) < length:
        raise Unreadable("cut short")
    return data
