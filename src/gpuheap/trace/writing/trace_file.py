"""One trace on its way to the disk."""

import contextlib
import fcntl
import io
import math
from collections.abc import Generator, Iterable
from pathlib import Path

import pyarrow

from gpuheap import outputs
from gpuheap.trace.schema import Header, schema_with
from gpuheap.trace.writing.capping import Start

# A rewrite reads so much for each byte that is added, and so ends before the file reaches its cap.
_REWRITE_FROM, _PACE = 0.75, 8
_SHARE_KEPT = 0.4


class TraceFile:
    """At any moment the file is a whole trace, but for the batch that is being written.

    Raises OSError if the disk is full, and leaves the batches before that.
    """

    def __init__(self, path: Path, header: Header, max_size: int | None) -> None:
        self.path = path
        self._header = header
        self._max_size = max_size if not path.exists() or path.is_file() else None
        self._stream = _Stream(path, header)
        self._shortened_to = 0
        self._rewrite: Generator[int, None, None] | None = None

    def write(self, batch: pyarrow.RecordBatch) -> None:
        before = self._stream.size
        self._stream.write([batch])
        # If the live blocks alone outgrow the cap, the file must, and is not rewritten each time.
        due = max(_REWRITE_FROM * (self._max_size or math.inf), 1.5 * self._shortened_to)
        if self._max_size and self._rewrite is None and self._stream.size > due:
            self._rewrite = self._drop_old_events(int(_SHARE_KEPT * self._max_size))
        self._advance_rewrite(_PACE * (self._stream.size - before))

    def close(self) -> None:
        if self._rewrite is not None:
            with contextlib.closing(self._rewrite), contextlib.suppress(OSError):
                if self._max_size and self._stream.size > self._max_size:
                    self._advance_rewrite(math.inf)
        self._stream.close()

    def _advance_rewrite(self, nbytes: float) -> None:
        while self._rewrite is not None and nbytes > 0:
            try:
                nbytes -= next(self._rewrite)
            except StopIteration:
                self._rewrite = None

    def _drop_old_events(self, bytes_to_keep: int) -> Generator[int, None, None]:
        """Yield the bytes of each small step. The job would stall if a large file took one."""
        target = self.path.resolve()
        successor = outputs.temporary_beside(target)
        start, cut = Start(self._header), self._stream.size - bytes_to_keep
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(successor.unlink, missing_ok=True)
            file = cleanup.enter_context(target.open("rb", buffering=0))
            batches, read = pyarrow.ipc.open_stream(file), 0
            while read < cut:
                start.add(batches.read_next_batch())
                step, read = file.tell() - read, file.tell()
                yield step
            stream = _Stream(successor, start.header)
            stream.write(start.remains())
            for batch in batches:  # Those that come meanwhile too.
                stream.write([batch])
                step, read = file.tell() - read, file.tell()
                yield step
            successor.replace(target)
        self._stream.close()
        self._stream, self._header, self._shortened_to = stream, start.header, stream.size


class _Stream:
    def __init__(self, path: Path, header: Header) -> None:
        self.size = 0
        self._file = outputs.open_trace(path)
        with contextlib.suppress(OSError):  # It warns off other recordings, where locks exist.
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._encoded = io.BytesIO()
        options = pyarrow.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        schema = schema_with(header)
        self._encoder = pyarrow.ipc.new_stream(self._encoded, schema, options=options)
        # Arrow writes the schema with the first batch, and a trace may never get one.
        self.write([pyarrow.RecordBatch.from_pylist([], schema)])

    def write(self, batches: Iterable[pyarrow.RecordBatch]) -> None:
        for batch in batches:
            self._encoder.write_batch(batch)
            self._flush()

    def close(self) -> None:
        with self._file, contextlib.suppress(OSError):  # Readers do without the end marker.
            self._encoder.close()
            self._flush()

    def _flush(self) -> None:
        data = memoryview(self._encoded.getvalue())
        self._encoded.seek(0)
        self._encoded.truncate()
        try:
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(self.size)
                self._file.seek(self.size)
            raise
        self.size += written
