"""The examples of one run: those to learn, those held out, and their labels."""

import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from berth.errors import BerthError
from berth.evaluation.classification import Rejected
from berth.evaluation.entities import Marked
from berth.evaluation.examples import Example, Scorer
from berth.evaluation.labels import Labels
from berth.evaluation.left_out import LeftOut
from berth.evaluation.scorers import scorer_for
from berth.files.columns import Named
from berth.tasks.fill_mask import UNIVERSAL_MASK
from berth.training import tag_set
from berth.training.label_set import find_labels
from berth.training.options import TrainOptions
from berth.training.split import labels_of, split, without
from berth.training.tables import Data, NamedRows, is_tokenized, read_table, usable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    name: str
    """Of the file that the examples' places are in."""
    examples: list[Example]


@dataclass(frozen=True)
class Corpus:
    training: Part
    held_out: Part
    labels: list[str]
    tokenized: Any = None
    """A caller's own dataset, which takes the place of `training`."""
    unlabelled: int = 0
    """The rows that were skipped, a held-out file's included."""

    def respelled(self, labels: list[str]) -> "Corpus":
        """With the same labels in another case or order, or a tagger's in another scheme."""
        name_of, kinds = Labels(labels).name_of, Labels(tag_set.kinds_of(labels))

        def gold(old: Any) -> Any:
            if isinstance(old, Marked):
                spans = (span._replace(label=kinds.spelling(span.label)) for span in old.entities)
                return old._replace(entities=list(spans))
            return name_of(old) if isinstance(old, str) else frozenset(map(name_of, old))

        def part(old: Part) -> Part:
            return Part(old.name, [replace(e, gold=gold(e.gold)) for e in old.examples])

        if labels == self.labels:
            return self
        return replace(
            self, training=part(self.training), held_out=part(self.held_out), labels=labels
        )


def read_corpus(
    data: Data,
    held_out: Data | float,
    options: TrainOptions,
    columns: Named,
    marks: Sequence[str] | None = None,
) -> Corpus:
    """Read and split a run's rows. `marks` are the user's own values for "no label"."""
    if isinstance(held_out, int | float) and not 0 < held_out < 1:
        raise BerthError("--held-out is a file, or a share between 0 and 1 such as 0.1.")
    tokenized = data if is_tokenized(data) else None
    labels, unlabelled = _given_labels(options, are_numbered=tokenized is not None), 0
    if tokenized is None:
        table = read_table(data, "data", _scorer(options, labels), columns)
        if options.is_tagger and not labels:
            labels = tag_set.find_tags(table, marks)
        elif options.kind.has_labels and not labels:
            labels = find_labels(table, options.multi_label, marks)
        training, unlabelled = _part(table, options, labels, marks)
    elif isinstance(held_out, int | float):
        raise BerthError("a tokenized dataset cannot be scored. Give held_out, with its texts.")
    else:
        training = Part("data", [])
    if options.kind.has_labels and len(labels) < (1 if options.multi_label else 2):
        raise BerthError(
            f"{training.name} has too few labels to choose from: {', '.join(labels) or 'none'}."
            + (" Name them with labels." if tokenized is not None else "")
        )
    if options.multi_label and len({example.gold for example in training.examples}) == 1:
        raise BerthError(
            f"every row of {training.name} has the same labels. If its cells are a 0 or a 1 for "
            "each label, write the labels' names instead."
        )

    if isinstance(held_out, int | float):
        apart = Part(training.name, split(training.examples, held_out, options.seed))
        kept = without(training.examples, apart.examples)
    else:
        table = read_table(held_out, "held_out", _scorer(options, labels), columns)
        apart, skipped = _part(table, options, labels, marks)
        unlabelled += skipped
        kept = _unseen(training, apart)
    if kept and (unused := set(result_labels(labels, options)).difference(*map(labels_of, kept))):
        logger.warning("No row to learn from has the label %s.", ", ".join(map(repr, unused)))
    return Corpus(Part(training.name, kept), apart, labels, tokenized, unlabelled)


def result_labels(labels: list[str], options: TrainOptions) -> list[str]:
    """The labels that examples and results hold. For a tagger, these are the kinds of its tags."""
    return tag_set.kinds_of(labels) if options.is_tagger else labels


def as_json_lines(examples: Iterable[Example]) -> Iterable[str]:
    """In the form that `berth evaluate` reads with no flag."""
    return (json.dumps(_record(example), ensure_ascii=False) + "\n" for example in examples)


def digest(examples: Iterable[Example]) -> str:
    hashed = hashlib.sha256()
    for line in as_json_lines(examples):
        hashed.update(line.encode())
    return f"sha256:{hashed.hexdigest()}"


def _given_labels(options: TrainOptions, *, are_numbered: bool) -> list[str]:
    """A tagger's may be given as tags, or as kinds unless the data's tags `are_numbered`."""
    names = list(options.labels or [])
    if not (options.is_tagger and names):
        return names
    if tag_set.are_tags(names):
        return tag_set.completed(names)
    if are_numbered:
        raise BerthError("labels must name the dataset's 0, 1 and so on, as in O, B-PER, I-PER.")
    return tag_set.bio_tags(names)


def _part(
    table: NamedRows, options: TrainOptions, labels: list[str], marks: Sequence[str] | None
) -> tuple[Part, int]:
    """The examples of a table, and how many rows it had that have no label."""
    if options.is_tagger:
        are_numbered = tag_set.are_tags(options.labels or [])
        examples = tag_set.tagged_examples(table, labels, marks, are_numbered=are_numbered)
    else:
        examples = list(map(_learnable, table.examples(_scorer(options, labels), marks)))
    kept = usable(table.name, examples, left_out := LeftOut())
    left_out.report(table.name)
    return Part(table.name, kept), left_out.count


def _learnable(example: Example) -> Example:
    """The example, or an unlabelled one if it does not say which label to learn."""
    if isinstance(example.gold, Rejected):
        return replace(example, fault="the annotator rejected the label", is_unlabelled=True)
    return example


def _scorer(options: TrainOptions, labels: Sequence[str]) -> Scorer[Any]:
    return scorer_for(options.task, Labels(labels), options.multi_label)


def _unseen(training: Part, held_out: Part) -> list[Example]:
    kept = without(training.examples, held_out.examples)
    if training.examples and not kept:
        raise BerthError(f"every text of {training.name} is held out, so none is left to learn.")
    if shared := len(training.examples) - len(kept):
        logger.warning("Leaving out %d rows whose text or context is held out too.", shared)
    return kept


def _record(example: Example) -> dict[str, Any]:
    texts, gold = example.texts, example.gold
    if "context" in texts:
        return {**texts, "answers": [{"text": a.text, "answer_start": a.start} for a in gold]}
    if isinstance(gold, Marked):
        return tag_set.record_of(texts["text"], gold)
    if not isinstance(gold, list):
        return {**texts, "label": sorted(gold) if isinstance(gold, frozenset) else gold}
    whole = text = texts["text"]
    for start, end in reversed(gold):
        text = text[:start] + UNIVERSAL_MASK + text[end:]
    return {"text": text, "label": [whole[start:end] for start, end in gold]} if gold else texts
