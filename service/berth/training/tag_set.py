"""The tags of a new entity tagger, from the rows that it will learn."""

from collections.abc import Iterable, Sequence

from berth.errors import BerthError
from berth.evaluation.entities import Entities, Marked
from berth.evaluation.examples import Example
from berth.evaluation.labels import Labels, folded
from berth.evaluation.left_out import LeftOut
from berth.files.cells import as_number, as_text, as_whole, unpacked
from berth.files.rows import Cells, FileRow
from berth.tasks.tags import OUTSIDE, Tag, read_tags
from berth.training.tables import NamedRows, convert_all, usable


def find_tags(table: NamedRows, marks: Sequence[str] | None) -> list[str]:
    """The tags that the file gives for its numbers, or else BIO tags for the kinds that it has."""
    written = {tag: None for row in table.rows for tag in _tags_in(row) if tag[0].isalpha()}
    # Only the whole tag set tells `LOC-B` from a kind of that name, so it is read first.
    scorer = _scorer(bio_tags(kinds_of(written)))
    _check_no_bare_numbers(table)
    examples = usable(table.name, table.examples(scorer, marks), LeftOut())
    used = [span.label for example in examples for span in example.gold.entities]
    if not used:
        raise BerthError(f"no row of {table.name} has an entity.")
    if scorer.labels.file_has_names and scorer.labels.numbered:
        return completed(scorer.labels.numbered)
    return bio_tags(sorted({folded(kind): kind for kind in reversed(used)}.values()))


def tagged_examples(
    table: NamedRows, tags: list[str], marks: Sequence[str] | None, *, are_numbered: bool
) -> list[Example]:
    """An example for each row. With `are_numbered`, the user gave `tags` in the file's order."""
    if not are_numbered:
        _check_no_bare_numbers(table)
    scorer = _scorer(tags)

    def checked(example: Example) -> Example:
        for kind in [] if example.fault else scorer.labels_in(example.gold):
            if not scorer.predicted_labels.knows(kind):
                raise BerthError(f"there is no label {kind!r}. Labels: {', '.join(kinds_of(tags))}")
        return example

    return convert_all(table.name, table.examples(scorer, marks), checked)


def are_tags(names: Sequence[str]) -> bool:
    """Whether these are tags, such as O and B-PER, and not kinds, such as PER."""
    return OUTSIDE in names or any(tag.kind != name for name, tag in read_tags(names).items())


def kinds_of(tags: Iterable[str]) -> list[str]:
    return list({tag.kind: None for tag in read_tags(tags).values() if tag.kind != OUTSIDE})


def bio_tags(kinds: Iterable[str]) -> list[str]:
    return [OUTSIDE, *(f"{mark}-{kind}" for kind in kinds for mark in "BI")]


def completed(tags: Sequence[str]) -> list[str]:
    """`tags`, followed by any that they lack to mark a text: O, and an inside tag for each kind."""
    present = set(read_tags(tags).values())
    needed = {OUTSIDE: OUTSIDE} | {kind: f"I-{kind}" for kind in kinds_of(tags)}
    return [*tags, *(name for kind, name in needed.items() if Tag(kind) not in present)]


def record_of(text: str, gold: Marked) -> Cells:
    """An example as a file's row. Input that came as words stays so, as it is scored by word."""
    if not gold.words:
        spans = [{**span._asdict(), "text": text[span.start : span.end]} for span in gold.entities]
        return {"text": text, "entities": spans}
    tags = [OUTSIDE] * len(gold.words)
    places = {start: index for index, (start, _) in enumerate(gold.words)}
    for span in gold.entities:
        index, mark = places[span.start], "B"
        while index < len(tags) and gold.words[index][1] <= span.end:
            tags[index], index, mark = f"{mark}-{span.label}", index + 1, "I"
    return {"tokens": [text[start:end] for start, end in gold.words], "ner_tags": tags}


def _scorer(tags: list[str]) -> Entities:
    labels = Labels(tags)
    labels.is_open = True  # The file's scheme may have tags that the model's lacks, such as E-PER.
    return Entities(labels)


def _tags_in(row: FileRow) -> list[str]:
    """The row's tags as written. A row of spans has none."""
    cell = unpacked(row.values.get("label"))
    if isinstance(cell, str) and as_number(cell) is None:
        cell = cell.strip("[]").replace(",", " ").split()
    marks = cell if isinstance(cell, list) else []
    return list(filter(None, (as_text(m) for m in marks if isinstance(m, str | int | float))))


def _check_no_bare_numbers(table: NamedRows) -> None:
    """Refuses numeric tags with no names, which would be read in Berth's own tag order."""
    for row in table.rows:
        numbers = (as_whole(tag) for tag in ([] if row.numbering else _tags_in(row)))
        if (number := next((n for n in numbers if n is not None and n >= 0), None)) is not None:
            raise BerthError(
                f"{table.name}, {row.place}: the tag {number} is a number. Name the file's 0, 1 "
                "and so on, as in --labels O,B-PER,I-PER."
            )
