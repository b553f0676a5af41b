"""Accuracy, F1 and the confusion matrix."""

import re
from collections import Counter
from typing import Any

from berth.errors import BerthError
from berth.evaluation.confidence import Calibration, Sweep, covered
from berth.evaluation.counts import Counts
from berth.evaluation.examples import Metrics, Scorer, Texts, named, texts_of
from berth.evaluation.labels import Labels, is_several
from berth.evaluation.survey import is_mark
from berth.files.cells import Verdict, as_place, as_text, as_whole, chosen, is_null
from berth.files.columns import text_layouts
from berth.files.json_text import shown
from berth.files.rows import Cells, UnlabelledError
from berth.library.runner import Options
from berth.tasks.classification import Classification
from berth.tasks.decisions import decision

_LABEL_COLUMNS = named(
    "label", "label", "labels", "gold_label", "class", "category", "target", "cats"
)
_BETWEEN_LABELS = re.compile(r"[,;|]")
_HASH = re.compile(r"(?<=\S)#(?=[^\s#])")
# As numpy prints them.
_SPACED_NUMBERS = re.compile(r"\[?\s*\d+(\s+\d+)+\s*\]?")
_COLUMN_OF = "label:"
SEVERAL_LABELS = "may be several labels. If a row may have more than one, it needs --multi-label"


class Rejected(str):
    """Gold that says only which label is wrong. It reads `not LABEL`."""

    @classmethod
    def of(cls, label: str) -> "Rejected":
        return cls(f"not {label}")

    @property
    def label(self) -> str:
        return self.removeprefix("not ")


class OneLabel(Scorer[str]):
    """Scores single-label classification. Gold is a label's name, which the model may lack."""

    layouts = (text_layouts(Classification.fields), _LABEL_COLUMNS)
    main_metric = "accuracy"

    @classmethod
    def for_model(cls, labels: Labels, multi_label: bool) -> Scorer[Any]:
        if multi_label:
            return ManyLabels(labels)
        return YesOrNo(labels) if len(labels.names) == 1 else cls(labels)

    def values_in(self, cell: object) -> list[str]:
        return _as_texts(self._parts(cell))

    def labels_in(self, gold: str) -> list[str]:
        return [gold.label if isinstance(gold, Rejected) else gold]

    def read(self, values: Cells) -> tuple[Texts, str]:
        cell, labels = values["label"], self.labels
        label, *others = self._parts(cell) or [None]
        if isinstance(label, Verdict):
            return self.read_verdict(values, label)
        is_new = isinstance(label, str) and labels.names and not labels.explains(label)
        if others or (is_new and is_several(str(label), labels.knows)):
            raise BerthError(f"{shown(cell)} {SEVERAL_LABELS}")
        return texts_of(values), labels.name_of(label)

    def read_verdict(self, values: Cells, verdict: Verdict) -> tuple[Texts, str]:
        written = as_text(verdict.label)
        is_known = written.isdecimal() or self.labels.knows(self.labels.renamed(written))
        if self.labels.names and not (verdict.holds or is_known):
            raise UnlabelledError("the annotator rejected a label that the model lacks")
        label = self.labels.name_of(verdict.label)
        if not verdict.holds:
            label = Rejected.of(label)
        # A model with one output, or one that learnt from such rows, has the label `not LABEL`.
        return texts_of(values), self.labels.spelling(label)

    def clear(self) -> None:
        self.confusion.clear()
        self._counts = Counts(self.labels.names)
        self._calibration, self._sweep, self._foreign = Calibration(), Sweep(), Sweep()
        self._right: Counter[bool] = Counter()
        self._sure: Counter[bool] = Counter()
        self._has_threshold = False

    def add(self, gold: str, result: Any) -> bool:
        found, confidence = self._decision(result), result["confidence"]
        if isinstance(gold, Rejected) and len(own := self.own_labels.names) == 2:
            others = [name for name in map(self.labels.spelling, own) if name != gold.label]
            gold = others[0] if len(others) == 1 else gold
        if isinstance(gold, Rejected):
            is_right = label_is_right = found != gold.label
            self._counts.add([], [] if is_right else [found], [])
        else:
            if self._lacks(gold):
                self._foreign.add(confidence, False)
                found = gold if result.get("unsure") else found
            # The confidence is in `label`, which a model with one output names even to say no.
            is_right, label_is_right = gold == found, gold == result["label"]
            self._counts.add([gold], [found], {gold} & {found})
        self.confusion[gold, found] += 1
        self._right[is_right] += 1
        self._note_threshold(result, is_right)
        for tally in (self._calibration, self._sweep):
            tally.add(confidence, label_is_right)
        return is_right

    def metrics(self) -> Metrics:
        counts, rows = self._counts, self._right.total()
        in_pairs = sorted({label for pair in self.confusion for label in pair})
        labels = list(dict.fromkeys([*counts.labels, *in_pairs]))
        sure = covered(self._sure[True], self._sure.total(), rows)
        return {
            "accuracy": self._right[True] / rows,
            "macro_f1": counts.macro_f1(),
            "calibration_error": self._calibration.error(),
            **(sure if self._has_threshold else {}),
            **({"unknown": self._foreign.count} if self._foreign.count else {}),
            "per_label": counts.per_label(),
            "confusion": {a: {b: self.confusion[a, b] for b in labels} for a in labels},
            "by_threshold": self._by_threshold(),
        }

    def _parts(self, cell: object) -> list[Any]:
        if isinstance(cell, str) and self.labels.knows(cell):
            return [cell]
        return parts if isinstance(parts := chosen(cell), list) else [parts]

    def _lacks(self, label: str) -> bool:
        return bool(self.own_labels.names) and not self.own_labels.knows(label)

    def _note_threshold(self, result: Any, is_right: bool) -> None:
        self._has_threshold = "unsure" in result
        if not result.get("unsure"):
            self._sure[is_right] += 1

    def _decision(self, result: Any) -> str:
        return str(result["label"])

    def _by_threshold(self) -> dict[str, Metrics]:
        above = 1 / len(self.labels.names) if self.labels.names else 0
        table = self._sweep.coverage(above)
        if self._foreign.count:
            for threshold, figures in self._foreign.coverage(above).items():
                table[threshold]["unknown_answered"] = figures["coverage"]
        return table


class YesOrNo(OneLabel):
    """Scores a binary classifier with one output, whose result always names its only label."""

    def __init__(self, labels: Labels) -> None:
        [name] = labels.names
        self._only = labels
        super().__init__(Labels([f"not {name}", name], labels.given))

    @property
    def predicted_labels(self) -> Labels:
        return self._only

    def add(self, gold: str, result: Any) -> bool:
        """Count one example. Any label but the model's, such as `ham` beside `spam`, means no."""
        no, yes = self.labels.names
        return super().add(yes if gold == yes else no, result)

    def _lacks(self, label: str) -> bool:
        return False

    def _note_threshold(self, result: Any, is_right: bool) -> None:
        """Do nothing: here a threshold separates no from yes, so no row is unsure."""

    def _decision(self, result: Any) -> str:
        yes, _ = decision(result, one_output=True)
        return self.labels.names[len(yes)]

    def _by_threshold(self) -> dict[str, Metrics]:
        yes = self.labels.names[1]
        return self._sweep.precision_and_recall(
            sum(self.confusion[yes, found] for found in self.labels.names)
        )


class ManyLabels(Scorer[frozenset[str]]):
    """Scores multi-label classification. Gold is a set of label names."""

    main_metric = "micro_f1"
    _sees_every_score = True

    def __init__(self, labels: Labels) -> None:
        super().__init__(labels)
        a_column_each = {f"{_COLUMN_OF}{name}": name for name in self.labels.names}
        columns = [*_LABEL_COLUMNS, a_column_each] if a_column_each else _LABEL_COLUMNS
        self.layouts = (text_layouts(Classification.fields), columns)

    def values_in(self, cell: object) -> list[str]:
        return _as_texts(self._parts(cell))

    def labels_in(self, gold: frozenset[str]) -> frozenset[str]:
        return gold

    def read(self, values: Cells) -> tuple[Texts, frozenset[str]]:
        if "label" not in values:
            return texts_of(values), self._set_columns(values)
        parts = self._parts(values["label"])
        if parts and isinstance(parts[0], Verdict):
            return self.read_verdict(values, parts[0])
        return texts_of(values), frozenset(self._names(parts))

    def read_verdict(self, values: Cells, verdict: Verdict) -> tuple[Texts, frozenset[str]]:
        label = self.labels.name_of(verdict.label)
        if self.labels.names not in ([], [label]):
            raise BerthError(
                f"a yes or no for {shown(label)} says nothing of the other labels. "
                "Give each text once, with a list of all its labels"
            )
        return texts_of(values), frozenset([label] if verdict.holds else [])

    def use_options(self, options: Options) -> None:
        self._sees_every_score = "top_k" not in options

    def clear(self) -> None:
        self.confusion.clear()
        self._counts, self._sweep = Counts(self.labels.names), Sweep()

    def add(self, gold: frozenset[str], result: Any) -> bool:
        self._counts.add(gold, result["labels"], gold.intersection(result["labels"]))
        if len(gold) == len(result["labels"]) == 1:
            self.confusion[min(gold), result["labels"][0]] += 1
        for score in result["scores"]:
            self._sweep.add(score["confidence"], score["label"] in gold)
        return gold == set(result["labels"])

    def metrics(self) -> Metrics:
        counts = self._counts
        sweep = {"by_threshold": self._sweep.precision_and_recall(counts.support)}
        return {
            "micro_f1": counts.micro()["f1"],
            "macro_f1": counts.macro_f1(),
            "per_label": counts.per_label(),
            **(sweep if self._sees_every_score else {}),
        }

    def _set_columns(self, values: Cells) -> frozenset[str]:
        cells = {name: values[_COLUMN_OF + name] for name in self.labels.names}
        # Jigsaw's test set has -1 in every column of a row that was not judged.
        if all(is_null(c) or not as_text(c) or is_mark(as_text(c)) for c in cells.values()):
            raise UnlabelledError("no label's column holds a 0 or a 1")
        return frozenset(name for name, cell in cells.items() if _is_set(cell))

    def _parts(self, cell: object) -> list[Any]:
        parts = chosen(cell)
        if isinstance(parts, str) and not self.labels.knows(parts):
            if _SPACED_NUMBERS.fullmatch(parts.strip()):
                return re.findall(r"\d+", parts)
            parts = [part for part in _BETWEEN_LABELS.split(parts) if part.strip()]
            parts = [name for part in parts for name in self._unjoined(part)]
        return parts if isinstance(parts, list) else [parts]

    def _names(self, parts: list[Any]) -> list[str]:
        if not self._are_flags(parts):
            return list(map(self.labels.name_of, parts))
        self.labels.note_numbers()
        return [name for name, on in zip(self.labels.numbered, parts, strict=True) if _is_set(on)]

    def _unjoined(self, part: str) -> list[str]:
        return split_at_hash(part) if self.labels.names and not self.labels.knows(part) else [part]

    def _are_flags(self, parts: list[Any]) -> bool:
        """Whether this is a 0 or a 1 for each label, and not a list of labels' numbers."""
        numbers = list(map(as_whole, parts))
        if len(parts) < 2 or not set(numbers) <= {0, 1}:
            return False
        if sorted(map(str, parts)) == ["0", "1"]:
            if len(self.labels.numbered) == 2:
                raise BerthError(
                    f"{shown(parts)} may mean one label or both. Write the labels' names"
                )
            return False
        if len(parts) != len(self.labels.numbered):
            raise BerthError(
                f"{shown(parts)} looks like a 0 or 1 for each label, but its length does not "
                "match the labels. Write the labels' names"
            )
        return True


def split_at_hash(cell: str) -> list[str]:
    """Split labels that doccano's CSV joined with `#`.

    Beware that `C#` and `FOOD#PRICE` may each be one label.
    """
    return _HASH.split(cell)


def _as_texts(parts: list[Any]) -> list[str]:
    labels = (part.label if isinstance(part, Verdict) else part for part in parts)
    return [text for label in labels if not is_null(label) and (text := as_text(label))]


def _is_set(cell: object) -> bool:
    number = as_place(cell)
    if number not in (0, 1):
        raise BerthError(f"{shown(cell)} in a label's column is neither 0 nor 1")
    return number == 1
