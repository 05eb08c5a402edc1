"""Features and pairs as rows of Arrow."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow
import pyarrow.compute

T = TypeVar("T")


def schema_of(row_type: Any) -> pyarrow.Schema:
    """For a dataclass of integers, lists of them, and strings."""
    scalars: dict[Any, Any] = {int: pyarrow.int32(), str: pyarrow.string()}
    return pyarrow.schema(
        (f.name, scalars.get(f.type, pyarrow.list_(scalars[int]))) for f in fields(row_type)
    )


class Prepared(Generic[T]):
    def __init__(self, table: pyarrow.Table, row_type: type[T]) -> None:
        self.table, self._row_type = table, row_type

    def lengths(self) -> np.ndarray:
        """Each row's tokens, by which batches are grouped."""
        if "input_ids" not in self.table.column_names:
            return np.zeros(len(self.table), dtype=int)
        return pyarrow.compute.list_value_length(self.table["input_ids"]).to_numpy()

    def take(self, indices: Sequence[int]) -> list[T]:
        # Table.take would first join all the chunks, reading the whole file.
        return [self._row_type(**self.table.slice(i, 1).to_pylist()[0]) for i in indices]
