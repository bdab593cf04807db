"""From a file's bytes to those that it packs. Content decides how, never the file's name."""

import gzip
import io
import lzma
from typing import Any, cast

from gpuheap._base.sizes import format_size
from gpuheap.trace.events import TraceError

MOST_XZ_MEMORY = 256 << 20  # What `xz -9` packs takes 65 MiB to unpack.

_GZIP_MAGIC = b"\x1f\x8b"
_XZ_MAGIC = b"\xfd7zXZ\x00"
_KINDS = {
    _GZIP_MAGIC: "compressed with gzip",
    _XZ_MAGIC: "compressed with xz",
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh": "compressed with bzip2",
}


def kind_of_archive(start: bytes) -> str | None:
    """Complete the words "The file is", or return None if it is no archive."""
    return next((kind for magic, kind in _KINDS.items() if start.startswith(magic)), None)


def unpacked(file: io.BufferedReader) -> io.BufferedReader:
    start = file.peek(len(_XZ_MAGIC))
    if start.startswith(_GZIP_MAGIC):
        return cast(io.BufferedReader, gzip.open(file))
    if start.startswith(_XZ_MAGIC):
        return io.BufferedReader(_XzStreams(file))
    if kind := kind_of_archive(start):
        raise TraceError(f"The file is {kind}. Save it as CSV: plain, .gz or .xz.")
    return file


class _XzStreams(io.RawIOBase):
    """`lzma.open` has no bound on memory, and ends in silence at a padded or corrupt stream."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self._begin_stream()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        while (packed := self._next_input()) is not None:
            if data := self._decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
        return 0

    def _begin_stream(self) -> None:
        self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=MOST_XZ_MEMORY)

    def _next_input(self) -> bytes | None:
        """Return None after the last stream."""
        if self._stream.eof:
            packed = self._stream.unused_data
            while not (packed := packed.lstrip(b"\0")):
                if not (packed := self._file.read1()):
                    return None
            self._begin_stream()
            return packed
        if not self._stream.needs_input:
            return b""
        if not (packed := self._file.read1()):
            raise EOFError
        return packed

    def _decompress(self, packed: bytes, most: int) -> bytes:
        try:
            return self._stream.decompress(packed, most)
        except lzma.LZMAError as error:
            if "limit" not in str(error):
                raise
            raise TraceError(
                f"The archive takes over {format_size(MOST_XZ_MEMORY)} of memory to unpack. "
                "Unpack it with `xz -d` first."
            ) from None
