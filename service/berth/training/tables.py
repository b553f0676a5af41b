"""The user's rows, from a file or from Python, and what is wrong with them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from berth.errors import BerthError
from berth.evaluation.examples import Example, Scorer
from berth.files.columns import Columns
from berth.files.reading import DataFile, RowT, read_rows
from berth.files.rows import FileRow
from berth.training.options import Data

T = TypeVar("T")

_FAULTS_SHOWN = 5


@dataclass(frozen=True)
class Table:
    """Kept as it was read: labels take two passes, and a pipe gives only one."""

    name: str
    rows: list[FileRow]

    def examples(self, scorer: Scorer[Any]) -> list[Example]:
        def example(row: FileRow) -> Example:
            if row.fault:
                raise BerthError(row.fault)
            return Example(row.place, *scorer.read(row.values))

        return convert_all(self.name, self.rows, example)


def read_table(data: Data, name: str, scorer: Scorer[Any], given: Mapping[str, str]) -> Table:
    """`name` is for rows that come from no file."""
    columns = Columns(*scorer.layouts, given=given)
    if isinstance(data, str | PathLike):
        data = DataFile(Path(data).expanduser())
    if isinstance(data, DataFile):
        return Table(str(data), list(read_rows(data, columns)))
    rows = [_row(number, cells, columns) for number, cells in enumerate(_items(data), 1)]
    if not rows:
        raise BerthError(f"{name} has no rows.")
    return Table(name, rows)


def is_tokenized(data: Data) -> bool:
    if isinstance(data, str | PathLike | DataFile | Iterator):
        return False
    first = next(_items(data), None)
    return isinstance(first, Mapping) and "input_ids" in first


def convert_all(name: str, rows: Iterable[RowT], convert: Callable[[RowT], T]) -> list[T]:
    """Refuses them all if any is bad, and names the first few."""
    converted, faults = [], []
    for row in rows:
        try:
            converted.append(convert(row))
        except BerthError as error:
            faults.append((row.place, str(error).removesuffix(".")))
    if not faults:
        return converted
    (place, fault), *others = faults
    places = ", ".join(place for place, _ in others[:_FAULTS_SHOWN])
    more = f" and {len(others) - _FAULTS_SHOWN} more" if len(others) > _FAULTS_SHOWN else ""
    also = f"\nAlso bad: {places}{more}. Mend or remove them." if others else ""
    raise BerthError(f"{name}, {place}: {fault}.{also}")


def _items(data: Any) -> Iterator[object]:
    # One of torch's datasets need only have a length and items.
    return iter(data) if isinstance(data, Iterable) else (data[i] for i in range(len(data)))


def _row(number: int, cells: object, columns: Columns) -> FileRow:
    if not isinstance(cells, Mapping):
        raise BerthError(
            f"a row must be a dict of its columns, not {type(cells).__name__}. "
            "For a DataFrame, give to_dict('records')."
        )
    plain = {str(k): v.tolist() if hasattr(v, "tolist") else v for k, v in cells.items()}
    row = FileRow(f"row {number}", plain)
    try:
        row.values = columns.pick(plain)
    except BerthError as error:
        row.fault = str(error)
    return row
