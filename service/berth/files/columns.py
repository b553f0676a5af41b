"""Which column holds which field."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache

from berth.errors import BerthError, clip, flag_of
from berth.files.rows import Cells, UnlabelledError, check_texts

Layout = Mapping[str, str]
"""One way to name a group of fields: a column's name for each."""

Named = Mapping[str, str | Sequence[str]]
"""The columns that the user named, by field. Several make one text, such as subject and body."""

_BETWEEN_PARTS = "\n"
_MOST_LISTED = 30
_OWN_NAMES = {"text", "text_pair", "label", "gold_label", "score"}

SINGLES: list[Layout] = [
    {"text": name} for name in ("text", "sentence", "full_text", "source_text")
]
PAIRS: list[Layout] = [
    {"text": first, "text_pair": second}
    for first, second in [
        ("text", "text_pair"),
        ("sentence1", "sentence2"),
        ("text1", "text2"),
        ("text_a", "text_b"),
        ("premise", "hypothesis"),
        ("question1", "question2"),
        ("question", "sentence"),
        ("query", "passage"),
        ("query", "document"),
    ]
]
QUESTIONS: list[Layout] = [{"question": "question", "context": "context"}]


def text_layouts(fields: Collection[str]) -> list[Layout]:
    """The usual names for a task's `fields`."""
    if "question" in fields:
        return QUESTIONS
    return [PAIRS[0], *SINGLES, *PAIRS[1:]] if "text_pair" in fields else SINGLES


class Columns:
    """Finds one layout of each group among a file's columns.

    `given` is None where there are no flags to name columns with.
    """

    def __init__(self, *groups: Sequence[Layout], given: Named | None = None) -> None:
        self.has_flags = given is not None
        self._parts = {field: _parts(field, names) for field, names in (given or {}).items()}
        self.given = given = {field: names[0] for field, names in self._parts.items()}
        """The first column of each field that the user named."""
        self._usual = groups
        fields = {field for group in groups for layout in group for field in layout}
        if unread := sorted(given.keys() - fields):
            raise BerthError(f"{column_flag(unread[0])} does not apply to this task.")
        self._groups = [_with_given(group, given) for group in groups]
        # Each further part of the text is found as a field of its own.
        further = self._parts.get("text", [])[1:]
        self._further = {f"text:{number}": name for number, name in enumerate(further, 2)}
        self._groups[1:1] = [[self._further]] if further else []
        self._known = {
            plain_name(name)
            for group in self._groups
            for layout in group
            for name in layout.values()
        }
        # Each object of a JSON file has columns of its own, and nearly all have the same.
        self._find_cached = lru_cache(maxsize=64)(self.find)

    def count_known(self, names: Iterable[str]) -> int:
        """Count the known column names in a row, to tell whether it is the header."""
        return len(self._known.intersection(map(plain_name, names)))

    def fit(self, names: Sequence[str]) -> bool:
        """Whether every needed column is there, though perhaps more than once."""
        present = set(map(plain_name, names))
        return all(
            any(present.issuperset(map(plain_name, layout.values())) for layout in group)
            for group in self._groups
        )

    def need(self, field: str) -> bool:
        """Whether every layout requires the field, or its parts, such as `label:spam`."""
        return any(
            all(any(key.partition(":")[0] == field for key in layout) for layout in group)
            for group in self._groups
        )

    def without(self, fields: Collection[str]) -> "Columns":
        """A copy that ignores the columns that the user named for `fields`."""
        given = {field: names for field, names in self._parts.items() if field not in fields}
        return Columns(*self._usual, given=given if self.has_flags else None)

    def pick(self, cells: Cells) -> Cells:
        values = {field: cells[name] for field, name in self._find_cached(tuple(cells)).items()}
        if self._further:
            values["text"] = _joined([values["text"], *map(values.pop, self._further)])
        return values

    def column_of(self, field: str, cells: Cells) -> str | None:
        return self._find_cached(tuple(cells)).get(field)

    @property
    def joins(self) -> bool:
        return bool(self._further)

    def find(self, names: Sequence[str]) -> dict[str, str]:
        """The column of each field."""
        found: dict[str, str] = {}
        for group in self._groups:
            for field, wanted in self._choose(group, names).items():
                matches = [wanted] if wanted in names else _like(wanted, names)
                if len(matches) > 1:
                    raise self._unclear(
                        f"{listed(matches)} could each be the {field}", field, names
                    )
                found[field] = matches[0]
        return found

    def _choose(self, group: Sequence[Layout], names: Sequence[str]) -> Layout:
        def absent(layout: Layout) -> list[str]:
            return [field for field, name in layout.items() if not _like(name, names)]

        fitting = [layout for layout in group if not absent(layout)]
        if not fitting:
            nearest = min(group, key=lambda layout: len(absent(layout)))
            field = absent(nearest)[0]
            name = (self.given | self._further).get(field)
            what = f"named {clip(name)!r}" if name else f"for the {field.replace('_', ' ')}"
            error = self._unclear(f"no column {what}", field, names)
            raise UnlabelledError(error) if field == "label" else error
        # Prefer a pair to one of its texts, and Berth's own names to the other usual ones.
        whole = [a for a in fitting if not any({*a.values()} < {*b.values()} for b in fitting)]
        own = [layout for layout in whole if _OWN_NAMES.issuperset(layout.values())]
        if len(best := own or whole) > 1:
            field = next(iter(best[0]))
            choices = " or ".join(" with ".join(layout.values()) for layout in best)
            raise self._unclear(f"the {field} could be {choices}", field, names)
        return best[0]

    def _unclear(self, cause: str, field: str, names: Sequence[str]) -> BerthError:
        field = "text" if field in self._further else field
        fix = f"Choose one with {column_flag(field)}" if self.has_flags else f"Name one {field}"
        return BerthError(f"{cause}. Its columns: {listed(names)}. {fix}.")


def _parts(field: str, names: str | Sequence[str]) -> list[str]:
    parts = list(dict.fromkeys(names)) if isinstance(names, list | tuple) else [str(names)]
    if not parts or (len(parts) > 1 and field != "text"):
        raise BerthError(f"{column_flag(field)} takes one column.")
    return parts


def _joined(cells: Sequence[object]) -> str:
    """Join several cells into one text, skipping empty ones, such as a missing subject."""
    texts = (check_texts({"text": cell})["text"] for cell in cells if cell is not None)
    return _BETWEEN_PARTS.join(text for text in texts if text.strip())


def _with_given(group: Sequence[Layout], given: Mapping[str, str]) -> Sequence[Layout]:
    """Put the user's columns into a group's layouts, and drop layouts with optional extras."""
    named = {field: given[field] for layout in group for field in layout if field in given}
    if not named:
        return group
    able = [layout for layout in group if named.keys() <= layout.keys()]
    if not able:
        raise BerthError(f"{' and '.join(map(column_flag, named))} do not go together.")
    fewest = min(map(len, able))
    layouts = [{**layout, **named} for layout in able if len(layout) == fewest]
    return list({tuple(layout.items()): layout for layout in layouts}.values())


def _like(wanted: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if plain_name(name) == plain_name(wanted)]


def plain_name(name: str) -> str:
    """Normalize a column's name, so that `Text Pair`, `text-pair` and `textPair` are equal."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(folded.replace("_", "").replace("-", "").split())


@lru_cache(maxsize=64)
def spellings(names: tuple[str, ...]) -> Mapping[str, str]:
    """Each column's name as it is written, by its `plain_name`."""
    return {plain_name(name): name for name in names}


def column_flag(field: str) -> str:
    return flag_of(f"{field}_column")


def listed(names: Sequence[str]) -> str:
    shown = [repr(clip(name, 40)) for name in names[:_MOST_LISTED]]
    return ", ".join(shown + ["..."] * (len(names) > _MOST_LISTED)) or "none"
