"""From a file's bytes to lines of text. The content decides how, never the file's name."""

import gzip
import io
import json
import lzma
import zlib
from collections.abc import Generator
from typing import Any, cast

from gpuheap._base.sizes import format_size
from gpuheap.trace.events import TraceError

LONGEST_LINE = 65_536
MOST_XZ_MEMORY = 256 << 20  # What `xz -9` packs takes 65 MiB to unpack.

_BINARY = (
    "This is binary data, not the text of a trace. Save a workbook as CSV, and unpack a zip, bzip2 "
    "or zstd archive. A recording cannot be compressed or piped in."
)


def read_lines(file: io.BufferedReader) -> Generator[str, None, None]:
    """Yield the lines of a plain, gzip or xz file, holding at most one in memory."""
    try:
        data = _unpacked(file)
        # A table's syntax is ASCII, as JSON's is, so the same rule tells UTF-8, -16 and -32 apart.
        # Titles and ids in a legacy code page need only stay distinct, which escaping achieves.
        # A statistical detector such as charset-normalizer finds no encoding for some valid tables.
        encoding = json.detect_encoding(data.peek(4))
        with io.TextIOWrapper(data, encoding, errors="surrogateescape") as text:
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
                if "\0" in line:
                    raise TraceError(_BINARY, number)
                if len(line) > LONGEST_LINE:
                    raise TraceError(f"The line is over {LONGEST_LINE:,} characters long.", number)
                yield line
    except EOFError:
        raise TraceError("The archive is truncated. Copy or record it again.") from None
    except (gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        if "limit" in str(error):
            raise TraceError(
                f"The archive takes over {format_size(MOST_XZ_MEMORY)} of memory to unpack. "
                "Unpack it with `xz -d` first."
            ) from None
        raise TraceError(f"The archive is corrupt ({error}). Copy or record it again.") from None
    except UnicodeDecodeError as error:
        raise TraceError(f"The text is not valid {error.encoding}: {error.reason}.") from None
    except OSError as error:
        raise TraceError(f"Cannot read the file: {error.strerror}.") from None


def _unpacked(file: io.BufferedReader) -> io.BufferedReader:
    if file.peek().startswith(b"\x1f\x8b"):
        return cast(io.BufferedReader, gzip.open(file))
    if file.peek().startswith(b"\xfd7zXZ\0"):
        return io.BufferedReader(_XzFile(file))
    return file


class _XzFile(io.RawIOBase):
    """Stands in for `lzma.open`, on which xopen also rests.

    `lzma.open` has no bound on memory. It also drops the rest of a file in silence after the
    padding that may follow an xz stream, or when a stream after the first is corrupt.
    """

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ, MOST_XZ_MEMORY)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        data = b""
        while not data:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._file.read1()):
                        return 0
                self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ, MOST_XZ_MEMORY)
            elif self._stream.needs_input and not (packed := self._file.read1()):
                raise EOFError
            data = self._stream.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        return len(data)
