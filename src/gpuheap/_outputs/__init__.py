"""Writing to the paths that users give, without destroying a file of theirs.

A file is overwritten only if it is empty or an earlier output of the same kind, and never if the
command has another use for it. This is checked before the work, so that a wrong path wastes no long
run. It is checked again on the open file, since the job may have put a file there.

Files are written in place, which keeps their links, owner and mode, and any descriptor that the
caller holds on a temporary file.
"""

import contextlib
import errno
import fcntl
import io
import itertools
import os
import re
import stat
import tempfile
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gpuheap._outputs.kinds import TRACE, Kind
from gpuheap.errors import Error, InvalidArgumentError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_STANDARD_OUTPUT, _STANDARD_ERROR = 1, 2
_DESCRIPTORS = Path("/dev/fd")


class Outputs:
    """The files of one command or call. Claiming one changes nothing on the disk."""

    def __init__(self, inputs: Iterable[str | Path] = (), role: str = "an input") -> None:
        self.take_standard_output = False
        self._roles = dict.fromkeys(map(Path, inputs), role)

    def claim(self, option: str, path: str | Path, kind: Kind) -> "OutputFile":
        """Claim a file for a result that is written in one piece."""
        path = Path(path)
        with _refusing(kind, path):
            descriptor = own_descriptor(path)
            self._claim(option, path, None if descriptor is not None else kind)
            self.take_standard_output |= descriptor == _STANDARD_OUTPUT
            return OutputFile(path, kind, descriptor)

    def claim_standard_output(self, option: str, kind: Kind) -> "OutputFile":
        with _refusing(kind, "-"):
            if self.take_standard_output:
                raise _overwrite(option, "standard output", "which has another result")
            self.take_standard_output = True
            return OutputFile(Path("-"), kind, _STANDARD_OUTPUT)

    def claim_traces(self, option: str, path: Path, main: Path) -> None:
        """Claim `main`, and the traces that other processes name after `path`.

        Call this after every other claim, since it checks those names against the earlier claims.
        """
        with _refusing(TRACE, main):
            for descriptor in _STANDARD_OUTPUT, _STANDARD_ERROR:
                self._roles.setdefault(_DESCRIPTORS / str(descriptor), "the program's own output")
            self._claim(option, main, TRACE)
            # The writer skips a name that a user's file has, but it cannot know that the command
            # has another use for an earlier trace, or for a file that does not exist yet.
            present = path.parent.glob("*")
            unborn = (other for other in self._roles if _same_file(other.parent, path.parent))
            for other in itertools.chain(present, unborn):
                if other.name != main.name and _is_named_after(other, path):
                    self._refuse_second_use(option, other)

    def _claim(self, option: str, path: Path, kind: Kind | None) -> None:
        self._refuse_second_use(option, path)
        if kind is not None:
            try:
                _try_writing(path, kind)
            except FileExistsError:
                reason = f"which is no {kind.noun} that gpuheap wrote"
                raise _overwrite(option, path, reason) from None
        self._roles[path] = f"the file of {option}"

    def _refuse_second_use(self, option: str, path: Path) -> None:
        if _is_device(path):  # /dev/null and a terminal can take any number of outputs.
            return
        for other, role in self._roles.items():
            if _same_file(path, other):
                raise _overwrite(option, path, f"which is also {role}")


class OutputFile:
    """A claimed place for a result. What it holds now stays until the result is complete."""

    def __init__(self, path: Path, kind: Kind, descriptor: int | None) -> None:
        self.path = path
        self.kind = kind
        self._absolute = path.absolute()
        self._stream: io.FileIO | None = None
        if descriptor is not None:
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                raise OSError(errno.EBADF, "It is open for reading only")
            # Opening its path anew would lose the place in a file that the shell has opened.
            self._stream = io.FileIO(os.dup(descriptor), "w")
        elif _is_stream(path):
            self._stream = io.FileIO(path, "w")

    def write(self, content: bytes) -> Path:
        """Return the path written, which is a free name nearby if another file has taken ours."""
        try:
            if self._stream is not None:
                with self._stream as stream, contextlib.suppress(BrokenPipeError):
                    if stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
                        stream.seek(0, os.SEEK_END)
                    _write_all(stream, content)
                return self.path
            path = first_free(numbered(self._absolute), self.kind)
            with _open(path, self.kind) as file:
                _replace_content(file, content)
        except OSError as error:
            raise Error(_cannot_write(self.kind, self.path, error)) from None
        return self.path.with_name(path.name)


class GrowingFile(io.FileIO):
    """A file that is written at its end for as long as a job runs, unless the job takes it over."""

    def write(self, data: "ReadableBuffer", /) -> int:
        if os.fstat(self.fileno()).st_size != self.tell():
            # The clean-up after this error must not change the job's file either, so the descriptor
            # is pointed at /dev/null.
            with io.FileIO(os.devnull, "r+") as null:
                os.dup2(null.fileno(), self.fileno(), inheritable=False)
            raise OSError("Something else has written to the file")
        return super().write(data)


def open_trace(path: Path) -> io.FileIO:
    """Open a trace from its start. Raises FileExistsError for a file that is no trace."""
    if _is_stream(path):
        return io.FileIO(path, "w")
    with _open(path, TRACE) as file:
        file.truncate(0)
        return GrowingFile(os.dup(file.fileno()), "r+")


def for_another_process(path: str | os.PathLike[str]) -> Path:
    """Return a path that means the same in another process.

    That process may have another working folder, and another device behind /dev/stdout.
    """
    return Path(path).resolve() if _is_device(Path(path)) else Path(path).absolute()


def marked(path: Path, mark: str) -> Path:
    """Put a mark such as ".rank1" before the suffix. A device such as /dev/null serves for all."""
    return path if _is_device(path) else path.with_name(f"{path.stem}{mark}{path.suffix}")


def numbered(path: Path, mark: str = "") -> Iterator[Path]:
    yield marked(path, mark)
    yield from (marked(path, f"{mark}.{number}") for number in itertools.count(1))


def first_free(paths: Iterator[Path], kind: Kind, used: Container[str] = ()) -> Path:
    """Return the first path that may be written, and that no recording is writing."""

    def is_free(path: Path) -> bool:
        # Opening a pipe that was not asked for would wait for a reader.
        if str(path) in used or stat.S_ISFIFO(_mode(path)) or is_foreign(path, kind):
            return False
        return not (kind is TRACE and _is_locked(path))

    return next(path for path in paths if _is_device(path) or is_free(path))


def is_foreign(path: Path, kind: Kind) -> bool:
    """Whether something is there that must not be overwritten."""
    if not _mode(path) or _is_stream(path):
        return False
    try:
        _open(path, kind).close()
    except OSError:
        return True
    return False


def own_descriptor(path: Path) -> int | None:
    """Return the descriptor that a path such as /dev/stdout or /dev/fd/63 stands for, if any."""
    is_number = path.name.isdecimal() and _same_file(path.parent, _DESCRIPTORS)
    for descriptor in [int(path.name)] if is_number else [_STANDARD_OUTPUT, _STANDARD_ERROR]:
        with contextlib.suppress(OSError, OverflowError):
            status = os.fstat(descriptor)
            if os.path.samestat(path.stat(), status) and not _is_device(path):
                return descriptor
    return None


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    # Any other error means that the file is missing, or that the file system has no locks.
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _try_writing(path: Path, kind: Kind) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
        return
    if size == 0 and path.suffix == ".py":  # An empty `__init__.py` is still a module.
        raise FileExistsError
    if not _is_stream(path):
        _open(path, kind).close()


def _open(path: Path, kind: Kind) -> io.FileIO:
    """Open or create a file and leave its content, or raise FileExistsError if that must stay."""
    file = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+")
    with contextlib.ExitStack() as on_refusal:
        on_refusal.enter_context(file)
        if not _may_overwrite(file, kind):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
        file.seek(0)
        on_refusal.pop_all()
    return file


def _may_overwrite(file: io.FileIO, kind: Kind) -> bool:
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return False
    if not file.read(1):
        return True
    file.seek(0)
    try:
        return kind.recognises(file)
    except ValueError:
        return False


def _replace_content(file: io.FileIO, content: bytes) -> None:
    # The part that needs new space is written first, so that a full disk leaves the earlier output
    # whole.
    size = file.seek(0, os.SEEK_END)
    try:
        _write_all(file, content[size:])
    except OSError:
        file.truncate(size)
        raise
    file.seek(0)
    _write_all(file, content[:size])
    file.truncate(len(content))


def _write_all(file: io.FileIO, content: bytes) -> None:
    left = memoryview(content)
    while left:
        left = left[os.write(file.fileno(), left) :]


def _is_stream(path: Path) -> bool:
    return stat.S_ISFIFO(_mode(path)) or _is_device(path)


def _is_device(path: Path) -> bool:
    """Only character devices count, since a disk has content to lose."""
    return stat.S_ISCHR(_mode(path))


def _mode(path: Path) -> int:
    """Return 0 if the path cannot be examined. The cause shows when the path is opened."""
    try:
        return path.stat().st_mode
    except OSError:
        return 0


def _is_named_after(other: Path, path: Path) -> bool:
    marks = r"(?:\.rank\d+|(?:\.rank\d+)?\.pid\d+(?:\.\d+)?)"
    return bool(re.fullmatch(re.escape(path.stem) + marks + re.escape(path.suffix), other.name))


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:  # One of the two does not exist, so only their names can be compared.
        return os.path.realpath(one) == os.path.realpath(other)


def _overwrite(option: str, path: str | Path, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{option} would overwrite {path}, {reason}. Give it a file of its own."
    )


def _cannot_write(kind: Kind, path: str | Path, error: OSError) -> str:
    return f"Cannot write the {kind.noun} to {path}: {error.strerror}."


@contextlib.contextmanager
def _refusing(kind: Kind, path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidArgumentError(_cannot_write(kind, path, error)) from None
