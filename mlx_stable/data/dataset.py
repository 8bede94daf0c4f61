"""A split as a list of examples."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from mlx_stable.core.errors import BadRow, InputError, Problem
from mlx_stable.data.columns import canonical
from mlx_stable.data.example import Example
from mlx_stable.data.fields import Ledger
from mlx_stable.data.row_format import RowFormat
from mlx_stable.data.tables import Table
from mlx_stable.data.values import LISTS, composed

_SAMPLED_ROWS = 1000


@dataclass(frozen=True)
class Examples:
    table: Table
    row_format: RowFormat

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Example:
        return self.row_format.example(self.table[int(index)], lambda column: column in self._list_columns)

    @cached_property
    def _list_columns(self) -> set[str]:
        """Those that somewhere hold a list whose length is not 1."""
        rows = (self.table[index].values for index in range(0, len(self), len(self) // _SAMPLED_ROWS + 1))
        cells = (cell for row in rows if isinstance(row, Mapping) for cell in row.items())
        return {canonical(name) for name, value in cells if isinstance(value, LISTS) and len(value) != 1}

    @cached_property
    def box_classes(self) -> tuple[str, ...] | None:
        """Those of every row, whatever --classes keeps. None unless the first readable row has boxes.

        They take a pass of their own, since no row's default prompt can be written without them.
        """
        reading, labels = self.row_format.boxes, None
        for values in (self.table[index].values for index in range(len(self))):
            with suppress(BadRow):
                if isinstance(values, Mapping):
                    row = (ledger := Ledger(frozenset(self.row_format.ignored))).open(values)
                    if reading.applies_to(row) and not self.row_format.answer_column:
                        labels = labels or set[str]()
                        labels |= {box.label for box in reading.annotation(row, ledger).boxes}
            if labels is None and isinstance(values, Mapping):
                break
        return None if labels is None else tuple(sorted(labels))

    def distinct_answers(self) -> set[str]:
        answers = set()
        for index in range(len(self)):
            with suppress(BadRow):
                answers.add(composed(self[index].answer).strip())
        return answers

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
