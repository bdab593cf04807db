"""The kinds of file that gpuheap writes, and how each is told from a file of the user's.

Content decides, since a name proves nothing. Whatever a release has written must stay known.
"""

import itertools
import json
import pickletools
import re
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

# A trace and a page begin with the job's command, which may be long.
_BYTES_OF_A_START = 2**22

_START_OF_JSON = rb'\{\n  "version": "[^"]+",\n  "driver": "\w+",\n  "allocations": \d'
_TITLE_OF_PAGE = '<link rel="icon" href="data:,">\n<title>[^<]* · gpuheap</title>'.encode()
_FIRST_KEYS_OF_SNAPSHOT = ["segments", "address", "total_size", "stream", "segment_type"]


class Kind(NamedTuple):
    noun: str
    recognises: Callable[[BinaryIO], bool]
    """Whether gpuheap wrote this file. It may raise ValueError to say no."""


def _is_trace(file: BinaryIO) -> bool:
    """An Arrow stream begins with a marker and the length of its schema. Ours has a known key."""
    if file.read(4) != b"\xff\xff\xff\xff":
        return False
    length = int.from_bytes(file.read(4), "little")
    return b"gpuheap.format" in file.read(min(length, _BYTES_OF_A_START))


def _is_json(file: BinaryIO) -> bool:
    start = file.read(1024)
    # The whole file is parsed, so that a log which only begins with a result is not overwritten.
    return bool(re.match(_START_OF_JSON, start) and json.loads(start + file.read()))


def _is_page(file: BinaryIO) -> bool:
    start = file.read(_BYTES_OF_A_START)
    return start.startswith(b"<!doctype html>") and bool(re.search(_TITLE_OF_PAGE, start))


def _is_snapshot(file: BinaryIO) -> bool:
    """Compare the first keys, which PyTorch's own snapshots have in another order.

    The pickle is only scanned, since loading it could run its code.
    """
    start = file.read(_BYTES_OF_A_START)
    texts = (text for _, text, _ in pickletools.genops(start) if isinstance(text, str))
    first = list(itertools.islice(texts, len(_FIRST_KEYS_OF_SNAPSHOT)))
    if first[:2] == ["segments", "device_traces"]:  # A job that never had a block.
        return {*first, *texts}.isdisjoint({"segment_alloc", "allocator_settings"})
    return first == _FIRST_KEYS_OF_SNAPSHOT


TRACE = Kind("trace", _is_trace)
JSON = Kind("JSON", _is_json)
PAGE = Kind("page", _is_page)
SNAPSHOT = Kind("snapshot", _is_snapshot)
