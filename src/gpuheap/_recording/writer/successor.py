"""Giving a file new contents, while it stays the same file in every other way."""

import contextlib
import io
import os
import shutil
import stat
import tempfile
from pathlib import Path

from gpuheap._outputs import GrowingFile

_PREFIX = ".gpuheap-"


class Successor:
    """A file that only this user can read, until it takes the place of `original`."""

    def __init__(self, original: io.FileIO, path: Path) -> None:
        self._original = original
        self._target = path.resolve()
        try:
            descriptor, name = tempfile.mkstemp(prefix=_PREFIX, dir=self._target.parent)
        except OSError:  # A file may be writable in a folder that is not.
            descriptor, name = tempfile.mkstemp(prefix=_PREFIX)
        self.file = GrowingFile(descriptor, "r+")
        self._path: Path | None = Path(name)

    def take_over(self) -> io.FileIO:
        """Return the one file that stays open, positioned at the end of the new contents."""
        self._original.write(b"")  # It raises if the job has taken the file over.
        # A rename shows a reader the old trace or the new one, and never a mixture.
        with contextlib.suppress(OSError):
            if self._path is not None and self._pass_for_original(self._path):
                self._path.replace(self._target)
                self._path = None
                self._original.close()
                return self.file
        self.file.seek(0)
        self._original.seek(0)
        with open(self._original.fileno(), "wb", closefd=False) as original:
            shutil.copyfileobj(self.file, original)
            original.truncate()
        return self._original

    def close(self) -> None:
        if self._path is not None:
            self.file.close()
            self._path.unlink(missing_ok=True)

    def _pass_for_original(self, path: Path) -> bool:
        """Copy the original's owner, group, access lists and mode, so that a rename loses none.

        Return False if the original has a second name, or was moved away.
        """
        original = os.fstat(self._original.fileno())
        if original.st_nlink != 1 or not os.path.samestat(original, self._target.lstat()):
            return False
        os.fchown(self.file.fileno(), original.st_uid, original.st_gid)
        wanted, present = _attributes(self._target), _attributes(path)
        for name in present.keys() - wanted.keys():
            os.removexattr(self.file.fileno(), name)
        for name, value in wanted.items() - present.items():
            os.setxattr(self.file.fileno(), name, value)
        os.fchmod(self.file.fileno(), stat.S_IMODE(original.st_mode))
        return True


def _attributes(path: Path) -> dict[str, bytes]:
    try:
        names = os.listxattr(path)
    except OSError:  # The file system has none.
        return {}
    return {name: os.getxattr(path, name) for name in names}
