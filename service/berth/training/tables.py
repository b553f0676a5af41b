"""The user's rows, from a file or from Python, and what is wrong with them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from berth.errors import BerthError
from berth.evaluation.examples import Example, Scorer, example_of
from berth.evaluation.left_out import LeftOut, first_few
from berth.evaluation.survey import survey
from berth.files.columns import Columns, Named
from berth.files.numbering import class_names
from berth.files.reading import DataFile, RowT, no_labels, read_rows, with_values
from berth.files.rows import Cells, FileRow

T = TypeVar("T")

Data = str | PathLike[str] | DataFile | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class NamedRows:
    """Rows kept as they were read: labels take several passes, and a pipe gives only one."""

    name: str
    rows: list[FileRow]

    def examples(self, scorer: Scorer[Any], unlabelled: Sequence[str] | None) -> list[Example]:
        """An example for each row, whether it is good, bad or unlabelled."""
        survey(self.name, self.rows, scorer, unlabelled)
        return [example_of(row, scorer) for row in self.rows]


def usable(name: str, examples: list[Example], left_out: LeftOut) -> list[Example]:
    """Returns the labelled examples, and counts the rest in `left_out`. Raises if any is bad."""

    def checked(example: Example) -> Example:
        if example.fault:
            raise BerthError(example.fault)
        return example

    if kept := convert_all(name, left_out.sift(examples), checked):
        return kept
    raise no_labels(name, examples[0])


def read_table(data: Data, name: str, scorer: Scorer[Any], given: Named) -> NamedRows:
    """Reads all rows. Messages use `name` for rows that come from no file."""
    columns = Columns(*scorer.layouts, given=given)
    if isinstance(data, str | PathLike):
        data = DataFile(Path(data).expanduser())
    if isinstance(data, DataFile):
        return NamedRows(str(data), list(read_rows(data, columns)))
    # A Hugging Face data set keeps the names of its classes beside its rows.
    features = getattr(data, "features", None)
    names = class_names(features.to_dict()) if features and hasattr(features, "to_dict") else {}
    numbered = enumerate(map(_cells, _items(data)), 1)
    unread = (FileRow(f"row {number}", cells, class_names=names) for number, cells in numbered)
    if not (rows := list(with_values(unread, columns))):
        raise BerthError(f"{name} has no rows.")
    return NamedRows(name, rows)


def is_tokenized(data: Data) -> bool:
    if isinstance(data, str | PathLike | DataFile | Iterator):
        return False
    first = next(_items(data), None)
    return isinstance(first, Mapping) and "input_ids" in first


def convert_all(name: str, rows: Iterable[RowT], convert: Callable[[RowT], T]) -> list[T]:
    """Converts every row. If any is bad, raises an error that names the first few."""
    converted, faults = [], []
    for row in rows:
        try:
            converted.append(convert(row))
        except BerthError as error:
            faults.append((row.place, str(error).removesuffix(".")))
    if not faults:
        return converted
    (place, fault), *others = faults
    places = first_few([place for place, _ in others], len(others))
    also = f"\nAlso bad: {places}. Fix or remove them." if others else ""
    raise BerthError(f"{name}, {place}: {fault}.{also}")


def _items(data: Any) -> Iterator[object]:
    # One of torch's datasets need only have a length and items.
    return iter(data) if isinstance(data, Iterable) else (data[i] for i in range(len(data)))


def _cells(row: object) -> Cells:
    if not isinstance(row, Mapping):
        raise BerthError(
            f"a row must be a dict of its columns, not {type(row).__name__}. "
            "For a DataFrame, give to_dict('records')."
        )
    return {str(k): v.tolist() if hasattr(v, "tolist") else v for k, v in row.items()}
