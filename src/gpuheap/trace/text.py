"""From a file's bytes to lines of text. Content decides how, never the file's name."""

import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Generator
from typing import cast

from gpuheap.trace.events import TraceError

LONGEST_LINE = 65_536

_GZIP_MAGIC = b"\x1f\x8b"
_XZ_MAGIC = b"\xfd7zXZ\x00"
_FOREIGN_MAGIC = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh": "compressed with bzip2",
}
# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(file: io.BufferedReader) -> Generator[str, None, None]:
    """Yield the lines of a plain, gzip or xz file, holding at most one in memory."""
    try:
        with _decode(_decompress(file)) as text:
            number = 0
            while line := text.readline(LONGEST_LINE + 1):
                number += 1
                if "\0" in line:
                    raise TraceError("This is binary data, not the text of a trace.", number)
                if len(line) > LONGEST_LINE:
                    raise TraceError(f"The line is over {LONGEST_LINE:,} characters long.", number)
                yield line
    except EOFError:
        raise TraceError("The archive is truncated. Copy or record it again.") from None
    except (gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise TraceError(f"The archive is corrupt ({error}). Copy or record it again.") from None
    except UnicodeDecodeError as error:
        raise TraceError(f"The text is not valid {error.encoding}: {error.reason}.") from None
    except OSError as error:
        raise TraceError(f"Cannot read the file: {error.strerror}.") from None


def _decompress(file: io.BufferedReader) -> io.BufferedReader:
    start = file.peek(len(_XZ_MAGIC))
    if start.startswith(_GZIP_MAGIC):
        return cast(io.BufferedReader, gzip.open(file))
    if start.startswith(_XZ_MAGIC):
        return cast(io.BufferedReader, lzma.open(file))
    for magic, kind in _FOREIGN_MAGIC.items():
        if start.startswith(magic):
            raise TraceError(f"The file is {kind}. Save it as CSV: plain, .gz or .xz.")
    return file


def _decode(file: io.BufferedReader) -> io.TextIOWrapper:
    start = file.peek(4)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return io.TextIOWrapper(file, encoding)
    if start[:2].count(0) == 1:
        return io.TextIOWrapper(file, "utf-16-le" if start[0] else "utf-16-be")
    # All that has a meaning is ASCII. Titles and ids in a legacy code page need only stay distinct.
    return io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape")
