"""One Arrow stream in an open file."""

import contextlib
import io
import os
from collections.abc import Generator, Iterable

import pyarrow

from gpuheap._recording.writer.stacks import Numbering, Stacks
from gpuheap.trace.schema import Header, header_text, schema_with


class Stream:
    """Raises OSError if the disk is full, and leaves the whole batches before that."""

    def __init__(self, file: io.FileIO, header: Header, stacks: Stacks) -> None:
        self.file = file
        self.header = header
        self.size = 0
        self._numbering = Numbering(stacks)
        self._encoded = io.BytesIO()
        options = pyarrow.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        schema = schema_with(header)
        self._encoder = pyarrow.ipc.new_stream(self._encoded, schema, options=options)
        # Arrow writes the schema with the first batch, and a trace may never get one.
        self._encoder.write_batch(pyarrow.RecordBatch.from_pylist([], schema))
        self._header_at = self._encoded.getvalue().index(header_text(header))
        self._flush()

    def write(self, batches: Iterable[pyarrow.RecordBatch]) -> None:
        """Take events without `frame` rows, whose stacks have the process's numbers."""
        for events in batches:
            for batch in self._numbering.for_file(events):
                self._encoder.write_batch(batch)
                self._flush()

    def read_back(self) -> Generator[tuple[pyarrow.RecordBatch, int], None, None]:
        """Yield the events that are written, also meanwhile, each with the offset of its end."""
        with io.FileIO(f"/proc/self/fd/{self.file.fileno()}") as file:
            options = pyarrow.ipc.IpcReadOptions(use_threads=False)
            for batch in pyarrow.ipc.open_stream(file, options=options):
                if (events := self._numbering.from_file(batch)) is not None:
                    yield events, file.tell()

    def close(self, stopped: str | None) -> None:
        with self.file, contextlib.suppress(OSError):  # Readers do without the end marker.
            if stopped is not None and os.fstat(self.file.fileno()).st_size == self.size:
                # The cause goes into room that the header has kept, since the disk may be full.
                text = header_text(self.header._replace(stopped=stopped))
                os.pwrite(self.file.fileno(), text, self._header_at)
            self._encoder.close()
            self._flush()

    def _flush(self) -> None:
        data = memoryview(self._encoded.getvalue())
        self._encoded.seek(0)
        self._encoded.truncate()
        try:
            written = 0
            while written < len(data):
                written += self.file.write(data[written:])
        except OSError:
            with contextlib.suppress(OSError):
                self.file.truncate(self.size)
                self.file.seek(self.size)
            raise
        self.size += written
