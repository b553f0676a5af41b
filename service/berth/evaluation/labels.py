"""Labels, by name or by number."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence

from berth.errors import BerthError, clip
from berth.files.cells import as_number, as_place, as_whole
from berth.files.json_text import shown
from berth.files.rows import Numbering, UnlabelledError, check_texts

_BETWEEN_LABELS = re.compile(r"[,;|]|(?<=\S)#(?=[^\s#])")
_FORMULA_ERRORS = {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!", "#ERROR!"}


class Labels:
    """A model's labels, and what a file's values mean in their terms.

    With no `names`, as before training, any label is taken as it is written. `given` is the user's
    `--label-names`: a name for each of 0, 1 and so on, or pairs such as `pos=positive`.
    """

    def __init__(self, names: Sequence[str] = (), given: Sequence[str] = ()) -> None:
        self.names, self.given = list(names), list(given)
        self.of_each_model = [self.names]
        self.read_numbers = False
        """Whether a number was read as an index into `names`, since no other order was given."""
        self.is_open = False
        """Whether to accept labels that the model lacks, as scoring does."""
        self.missing = frozenset[str]()
        """The file's marks for "no label"."""
        self.file_has_names = False
        self._by_name = {folded(name): name for name in names} | {name: name for name in names}
        self._foreign: dict[str, str] = {}
        self._meanings: dict[int | str, str] = {}
        # If "1" is a label's name, it cannot also be an index.
        self.numbered = [] if any(as_number(name) is not None for name in names) else self.names
        """What 0, 1 and so on stand for."""
        if given and all("=" in part and not self.knows(part) for part in given):
            pairs = (part.split("=", 1) for part in given)
            self._explain({_key(value): name.strip() for value, name in pairs})
        elif given:
            if names and not any(map(self.knows, given)):
                raise BerthError(f"--label-names: {self._unknown(given[0])}.")
            self._explain(dict(enumerate(given)))

    def adopt(self, numbering: Numbering) -> None:
        """Take a file's own names for its numbers, unless the model shares none of them."""
        self.file_has_names = bool(numbering)
        is_usable = not self.names or any(map(self.knows, numbering.values()))
        if is_usable and not self._has_numbering:
            self._explain({number: self.renamed(name) for number, name in numbering.items()})

    def name_of(self, cell: object) -> str:
        if cell is None or not str(cell).strip():
            raise UnlabelledError("the label is empty")
        if isinstance(cell, list | dict):
            raise BerthError(f"{shown(cell)} is not one label")
        text, number = check_texts({"label": str(cell).strip()})["label"], as_place(cell)
        if text in _FORMULA_ERRORS:
            raise BerthError(f"the label {text!r} is a spreadsheet's error")
        if name := self._meanings.get(_key(text)):
            if self.is_open or not self.names or self.knows(name):
                return name
            raise BerthError(self._unknown(name))
        if number is None or not self._has_numbering:
            # A spreadsheet or pandas may have saved the name 1 as 1.0.
            whole = text.removesuffix(".0") if number is not None else text
            if not self.names:
                return whole
            for spelling in (text, folded(text), whole):
                if spelling in self._by_name:
                    return self._by_name[spelling]
        if number is not None and 0 <= number < len(self.numbered):
            self.note_numbers()
            return self.numbered[number]
        is_name = number is None and as_number(text) is None
        if self.is_open and is_name and not is_several(text, self.knows):
            return self._foreign.setdefault(folded(text), text)
        raise BerthError(self._unknown(cell))

    def note_numbers(self) -> None:
        """Record that a number was read as an index into `numbered`."""
        self.read_numbers = not self._has_numbering

    def knows(self, name: str) -> bool:
        return folded(name) in self._by_name

    def explains(self, value: str) -> bool:
        """Whether a value is a label's name, or the user or the file has said what it means."""
        return self.knows(value) or _key(value) in self._meanings

    def renamed(self, name: str) -> str:
        return self._meanings.get(_key(name), name)

    def spelling(self, name: str) -> str:
        """The name in the model's own letter case, if the model has it."""
        return self._by_name.get(name, self._by_name.get(folded(name), name))

    @property
    def _has_numbering(self) -> bool:
        return any(isinstance(value, int) for value in self._meanings)

    def _explain(self, meanings: Mapping[int, str] | Mapping[int | str, str]) -> None:
        self._meanings |= {value: self.spelling(name) for value, name in meanings.items()}
        if numbers := sorted(value for value in self._meanings if isinstance(value, int)):
            are_places = numbers == list(range(len(numbers)))
            self.numbered = [self._meanings[number] for number in numbers] if are_places else []

    def _unknown(self, cell: object) -> str:
        by_number = self.numbered and as_whole(cell) is not None
        listed = clip(", ".join(self.numbered if by_number else self.names), 200)
        numbers = f", or 0 to {len(self.numbered) - 1}" if self.numbered else ""
        return f"there is no label {shown(cell)}. Labels: {listed}{numbers}"


class SharedLabels(Labels):
    """The labels of two models together, so that one reading of a file serves both."""

    _numbers_are_unclear = False

    def __init__(
        self, first: Sequence[str], second: Sequence[str], given: Sequence[str] = ()
    ) -> None:
        respelled = list(map(Labels(first).spelling, second))
        super().__init__([*first, *(name for name in respelled if name not in first)], given)
        self.of_each_model = [list(first), list(second)]
        same_order = all(a == b for a, b in zip(first, respelled, strict=False))
        self._numbers_are_unclear = bool(self.numbered) and not (same_order or self._has_numbering)
        if self._numbers_are_unclear:
            self.numbered = []

    def _unknown(self, cell: object) -> str:
        if as_whole(cell) is not None and self._numbers_are_unclear:
            return (
                f"the label {shown(cell)} is a number, and the models number their labels "
                "differently"
            )
        return super()._unknown(cell)


def is_several(text: str, is_label: Callable[[str], bool]) -> bool:
    """Whether a cell such as `4,27` or `billing|delivery` may be several labels, and not one."""
    parts = [part.strip() for part in _BETWEEN_LABELS.split(text) if part.strip()]
    if len(parts) > 1:
        return any(map(is_label, parts)) or all(map(str.isdecimal, parts))
    words = text.strip("[]").split()
    return len(words) > 1 and (all(map(str.isdecimal, words)) or all(map(is_label, words)))


def _key(value: str) -> int | str:
    return folded(value) if (number := as_place(value)) is None else number


def folded(name: str) -> str:
    """One spelling of a name, whatever its letter case and Unicode form."""
    return unicodedata.normalize("NFKC", name).casefold().strip()
