"""A split as a list of examples."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlx_stable.data.example import Example
from mlx_stable.data.row_format import RowFormat
from mlx_stable.data.tables import Table
from mlx_stable.errors import BadRow, InputError, Problem


@dataclass(frozen=True)
class Examples:
    table: Table
    row_format: RowFormat

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Example:
        return self.row_format.example(self.table[int(index)])

    def problem(self, index: int, message: str) -> Problem:
        record = self.table[int(index)]
        return Problem(record.file, record.row, message)

    @contextmanager
    def blaming(self, index: int) -> Iterator[None]:
        """Add the file and row to a `BadRow`."""
        try:
            yield
        except BadRow as error:
            raise InputError(str(self.problem(index, str(error)))) from error
