"""From arrays of numbers to the columns of a trace."""

from typing import Any

import numpy
import pyarrow
from numpy.typing import NDArray

from gpuheap.trace.schema import COLUMNS, OP_NAMES

ROWS_A_BATCH = 2**16


class Texts:
    """Numbers texts from 1, so that whole columns of them are handled as integers."""

    def __init__(self) -> None:
        self._texts = [""]
        self._numbers: dict[str, int] = {}

    def number(self, text: str | None) -> int:
        if text is None:
            return 0
        if text not in self._numbers:
            self._numbers[text] = len(self._texts)
            self._texts.append(text)
        return self._numbers[text]

    def column(self, numbers: NDArray[Any]) -> pyarrow.DictionaryArray:
        return text_column(numbers, self._texts)


def op_column(ops: NDArray[Any]) -> pyarrow.DictionaryArray:
    return pyarrow.DictionaryArray.from_arrays(ops.astype("i1"), OP_NAMES)


def batch_of(columns: dict[str, pyarrow.Array]) -> pyarrow.RecordBatch:
    """The columns that are left out are null."""
    rows = len(columns["op"])
    arrays = [
        columns[field.name] if field.name in columns else pyarrow.nulls(rows, field.type)
        for field in COLUMNS
    ]
    return pyarrow.record_batch(arrays, schema=COLUMNS)


def with_column(
    batch: pyarrow.RecordBatch, name: str, column: pyarrow.Array
) -> pyarrow.RecordBatch:
    return batch.set_column(batch.schema.get_field_index(name), name, column)


def masked(values: NDArray[Any], column: str, used: NDArray[numpy.bool_]) -> pyarrow.Array:
    dtype = COLUMNS.field(column).type.to_pandas_dtype()
    # Zeros under the nulls compress to nothing.
    return pyarrow.array(values.astype(dtype) * used, mask=~used)


def text_column(numbers: NDArray[Any], texts: list[str]) -> pyarrow.DictionaryArray:
    """The column's dictionary has only the texts that occur, so a batch is small and complete."""
    occurs = numpy.zeros(len(texts), bool)
    occurs[numbers] = True
    occurs[0] = False
    indices = pyarrow.array(
        numpy.maximum(occurs.cumsum(dtype="i4") - 1, 0)[numbers], mask=numbers == 0
    )
    dictionary = pyarrow.array([texts[at] for at in numpy.flatnonzero(occurs)], pyarrow.string())
    return pyarrow.DictionaryArray.from_arrays(indices, dictionary)
