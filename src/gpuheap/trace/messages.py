"""Checks the sizes that an Arrow stream's messages declare, before Arrow unpacks them.

Arrow allocates whatever a message asks for, and a kilobyte of zstd unpacks to 32 MiB. pyarrow
splits the stream into messages and verifies them, but it has no cap on memory and does not tell a
batch's size beforehand. So a few fields of Arrow's Message.fbs are looked up here.
"""

import contextlib
import io
import struct
from collections.abc import Iterator

import pyarrow

from gpuheap._base.sizes import format_size
from gpuheap.trace.files import STREAM_MAGIC

# The limit counts a batch's dictionaries too, packed or unpacked. Ours have about 5 MiB.
LARGEST_BATCH = 128 << 20
ARROW_FAILURES = (pyarrow.ArrowException, OSError, MemoryError, ValueError, struct.error)

_FEWEST_BYTES_A_ROW = 64
# The numbers of fields in the tables Message, DictionaryBatch and RecordBatch.
_HEADER = 2
_DATA, _IS_DELTA = 1, 2
_ROWS, _BUFFERS, _COMPRESSION = 0, 2, 3


class Unreadable(Exception):
    """The message of this error completes the words "The file is"."""


class CheckedStream(io.RawIOBase):
    """Passes a file on to Arrow, each message only once its sizes are found to be within bounds."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.unpacked_bytes = 0
        self._messages = self._check(file)
        self._message = io.BytesIO()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        if (data := self._message.read(size)) or size == 0:
            return data
        self._message = io.BytesIO(next(self._messages, b""))
        return self._message.read(size)

    def _check(self, file: io.BufferedReader) -> Iterator[bytes]:
        batch_began_at = 0
        for message in _messages(file):
            self.unpacked_bytes += _unpacked_size(message)
            _check_size(self.unpacked_bytes - batch_began_at)
            yield message.serialize()
            if message.type == "record batch":
                batch_began_at = self.unpacked_bytes
            elif message.type == "dictionary" and not file.peek(1):
                raise Unreadable("cut short")


def count_rows(file: io.BufferedReader) -> int:
    """Add up the rows that a seekable file declares before any damage, and unpack nothing."""
    total, position = 0, file.tell()
    file.seek(0)
    with contextlib.suppress(Unreadable, *ARROW_FAILURES):
        for message in _messages(file):
            if message.type == "record batch":
                rows = _Table(message.metadata).table(_HEADER).number(_ROWS, "<Q")
                _check_size(rows * _FEWEST_BYTES_A_ROW)
                total += rows
    file.seek(position)
    return total


def _messages(file: io.BufferedReader) -> Iterator[pyarrow.Message]:
    reader = pyarrow.ipc.MessageReader.open_stream(_BoundedReads(file))
    while start := file.peek(1)[: len(STREAM_MAGIC)]:
        # Arrow would take other bytes for the length of a message in its format of before 2019.
        if not STREAM_MAGIC.startswith(start):
            raise Unreadable("damaged: other data stands where a batch should begin")
        if (message := next(reader, None)) is None:
            return
        # Earlier versions declare their compression in another field.
        if message.metadata_version != pyarrow.ipc.MetadataVersion.V5:
            raise Unreadable("damaged: a batch is not in version 5 of Arrow's format")
        yield message


class _BoundedReads(io.RawIOBase):
    """Arrow reads each part of a message in one call, whose size is what the file declares."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        _check_size(size)
        if len(data := self._file.read(size)) < size:
            raise Unreadable("cut short")
        return data


class _Table:
    """A table of FlatBuffers, in data that Arrow has verified."""

    def __init__(self, data: pyarrow.Buffer, pointer: int = 0) -> None:
        self._data = data
        self._start = pointer + self._at(pointer, "<I")
        self._index = self._start - self._at(self._start, "<i")

    def offset(self, field: int) -> int:
        """Return 0 for a field that is left out."""
        entry = 4 + 2 * field
        return self._at(self._index + entry, "<H") if entry < self._at(self._index, "<H") else 0

    def number(self, field: int, layout: str) -> int:
        return self.offset(field) and self._at(self._start + self.offset(field), layout)

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._start + self.offset(field))

    def pairs(self, field: int) -> Iterator[tuple[int, int]]:
        vector = self._start + self.offset(field) + self.number(field, "<I")
        return struct.iter_unpack("<QQ", self._data[vector + 4 :][: 16 * self._at(vector, "<I")])

    def _at(self, position: int, layout: str) -> int:
        return int(struct.unpack_from(layout, self._data, position)[0])


def _unpacked_size(message: pyarrow.Message) -> int:
    if message.type not in ("dictionary", "record batch"):
        return 0
    batch, body = _Table(message.metadata).table(_HEADER), message.body or b""
    if message.type == "dictionary":
        if batch.number(_IS_DELTA, "<B"):
            raise Unreadable("damaged: a batch extends the dictionary of another")
        batch = batch.table(_DATA)
    if not batch.offset(_COMPRESSION):
        return sum(length for _, length in batch.pairs(_BUFFERS))
    # A compressed buffer begins with its unpacked length, or with -1 if it is stored as it is.
    return sum(
        max(length, struct.unpack_from("<q", body, min(start, len(body)))[0])
        for start, length in batch.pairs(_BUFFERS)
        if length
    )


def _check_size(nbytes: int) -> None:
    if nbytes > LARGEST_BATCH:
        raise Unreadable(
            f"damaged: a batch declares {format_size(nbytes)}, and the limit is "
            f"{format_size(LARGEST_BATCH)}"
        )
