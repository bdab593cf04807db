"""How processes join a recording. cpp/record/writer_link.hpp is their side."""

import array
import contextlib
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpuheap._recording.writer.ring import Ring

_NAME = r"(?P<host>.*?)(?:-rank(?P<rank>\d+))?-pid(?P<pid>\d+)-parent(?P<parent>\d+)"
_LONGEST_NAME = 256
_MOST_LINKS = 4  # Each connection takes a descriptor until its process has sent its ring.


class Arrival(NamedTuple):
    host: str
    rank: int | None
    pid: int
    parent_pid: int
    ring: Ring | str  # A text says why the process has no ring.


class Arrivals:
    def __init__(self, folder: Path, listener: socket.socket) -> None:
        self._folder = folder
        self._listener = listener
        self._links: list[socket.socket] = []
        listener.setblocking(False)

    def take(self) -> Iterator[Arrival]:
        """Yield the processes that have joined since the last call, without waiting for any."""
        for name, ring in self._rings_and_excuses():
            if parts := re.fullmatch(_NAME, name, re.DOTALL):
                rank = None if parts["rank"] is None else int(parts["rank"])
                yield Arrival(parts["host"], rank, int(parts["pid"]), int(parts["parent"]), ring)

    def _rings_and_excuses(self) -> Iterator[tuple[str, Ring | str]]:
        while True:
            with contextlib.suppress(BlockingIOError):
                while len(self._links) < _MOST_LINKS:
                    self._links.append(self._listener.accept()[0])
            unheard = len(self._links)
            for link in list(self._links):
                with contextlib.suppress(BlockingIOError):
                    message = _receive(link)
                    self._links.remove(link)
                    link.close()
                    yield message
            if len(self._links) == unheard:
                break
        for excuse in sorted(self._folder.glob("*.excuse")):
            yield excuse.stem, str(excuse.readlink())
            excuse.unlink()


def _receive(link: socket.socket) -> tuple[str, Ring | str]:
    """Return a process's name and its ring. The name is empty if it died before it sent them."""
    files = array.array("i")
    # `socket.recv_fds` drops its flags.
    text, control, _, _ = link.recvmsg(
        _LONGEST_NAME, socket.CMSG_LEN(files.itemsize), socket.MSG_DONTWAIT
    )
    for _, _, data in control:
        files.frombytes(data)
    name = os.fsdecode(text)
    if not files:
        return name, "the writer has too many open files (see `ulimit -n`)"
    try:
        return name, Ring(files[0])
    except OSError as error:
        return name, f"the writer cannot map its ring ({error.strerror})"
    finally:
        os.close(files[0])
