"""Turns examples into training rows and evaluation items, tokenized as in serving."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from berth.errors import BerthError
from berth.evaluation.answers import Answer
from berth.evaluation.examples import Example
from berth.evaluation.left_out import first_few
from berth.evaluation.masks import MASKED_SHARE, Guess, guesses, masked_rows
from berth.files.json_text import shown
from berth.tasks import AnyTask, heads
from berth.tasks.base import item_of
from berth.tasks.limits import NO_LIMITS, RequestBudget
from berth.tasks.logits import Logits
from berth.tasks.prepared import Encoded
from berth.tokenization import windows
from berth.tokenization.tensorizer import SPECIAL, TokenSequence
from berth.tokenization.tokenizer import Integers
from berth.training.tagging import TokenTagger

NO_TARGET = -100
"""The index that torch's losses ignore."""

_CONTEXT = 1
# BERT's recipe: 80% of the chosen tokens become the mask, 10% a random token, and 10% stay.
_MASKED, _SWAPPED = 0.8, 0.1


@dataclass(frozen=True, slots=True)
class TrainRow:
    row: TokenSequence
    targets: dict[str, Any]
    """The targets, under the argument names that transformers' models take."""


@dataclass(frozen=True, slots=True)
class EvalItem:
    rows: list[TokenSequence]
    result: Callable[[Iterable[Logits]], Any]
    """Converts the rows' outputs to the result that the task's scorer takes."""


class Featurizer(ABC):
    def __init__(self, task: AnyTask, examples: Iterable[Example]) -> None:
        self.task = task
        self.options = self._options_for(examples)
        """The request options that the model is scored with."""

    @abstractmethod
    def train_rows(self, example: Example) -> list[TrainRow]: ...

    def warnings(self) -> list[str]:
        """Warnings about labels that `train_rows` had to change or leave out."""
        return []

    def for_epoch(self, item: TrainRow, seed: Sequence[int]) -> TrainRow:
        """The row as one epoch sees it."""
        return item

    def eval_item(self, example: Example) -> EvalItem:
        encoded = self._encode(example)
        return EvalItem(encoded.rows, lambda outputs: encoded.decode(list(outputs)))

    def _options_for(self, examples: Iterable[Example]) -> dict[str, Any]:
        return {}

    def _encode(self, example: Example, **options: Any) -> Encoded[Any]:
        for field, text in example.texts.items():
            if field in ("question", "context") and not text:
                raise BerthError(f"the {field} is empty")
        item = item_of(example.texts)
        request = self.task.request_type(inputs=[item], **self.options, **options)
        return self.task.encode(request.inputs[0], request, RequestBudget(NO_LIMITS))


class WholeTexts(Featurizer):
    """Classification and regression."""

    def train_rows(self, example: Example) -> list[TrainRow]:
        gold, manifest = example.gold, self.task.manifest
        if manifest.multi_label:
            gold = np.array([name in gold for name in manifest.labels], np.float32)
        elif manifest.labels:
            gold = manifest.labels.index(gold)
        elif abs(gold) > np.finfo(np.float32).max ** 0.25:
            raise BerthError(f"the score {gold:g} is too large to learn. Scale the scores down")
        # A label applies to the whole text, and may not hold for each of its windows.
        [row] = self._encode(example, overflow="truncate").rows
        return [TrainRow(row, {"labels": gold})]


class Spans(Featurizer):
    """Question answering. A window without the answer learns to point at its first token."""

    def _options_for(self, examples: Iterable[Example]) -> dict[str, Any]:
        return {} if all(example.gold for example in examples) else {"allow_no_answer": True}

    def train_rows(self, example: Example) -> list[TrainRow]:
        rows = self._encode(example).rows
        start, end = _place(example.texts["context"], example.gold) if example.gold else (0, 0)
        covered = [
            row.positions[
                (row.sources == _CONTEXT) & (row.offsets[:, 0] < end) & (row.offsets[:, 1] > start)
            ]
            for row in rows
        ]
        # An answer that no window holds whole is taken from the one that has most of it.
        most = max(map(len, covered))
        if example.gold and not most:
            raise BerthError("the tokenizer produces no token for the answer")
        spans = (found[[0, -1]].tolist() if len(found) == most > 0 else (0, 0) for found in covered)
        return [
            TrainRow(row, {"start_positions": first, "end_positions": last})
            for row, (first, last) in zip(rows, spans, strict=True)
        ]


class TaggedWindows(Featurizer):
    """Entities: a row for each of serving's windows, with a tag for each token."""

    def __init__(self, task: AnyTask, examples: Iterable[Example]) -> None:
        super().__init__(task, examples)
        self._tagger = TokenTagger(task.manifest.labels, task.tensorizer.tokenizer)
        self._left_out: list[str] = []
        self._widened: list[str] = []

    def train_rows(self, example: Example) -> list[TrainRow]:
        text = example.texts["text"]
        tokens = self.task.tensorizer.tokenize(text)
        tags, left_out, widened = self._tagger.tag(text, tokens, example.gold.entities)
        self._left_out += [example.place] * left_out
        self._widened += [example.place] * widened
        # A window may start inside an entity or a word, so the whole text is tagged first.
        tag_of = dict(zip(_token_keys(tokens.ids, tokens.offsets), tags, strict=True))
        rows = []
        for row in self._encode(example).rows:
            if (own := row.sources != SPECIAL).any():
                targets = np.full(len(row), NO_TARGET)
                targets[own] = [tag_of[key] for key in _token_keys(row.ids[own], row.offsets[own])]
                rows.append(TrainRow(row, {"labels": targets}))
        return rows

    def warnings(self) -> list[str]:
        places_of = {
            "are left out, since they overlap a longer one or have no token": self._left_out,
            "start or end inside a word, and are learnt as whole words": self._widened,
        }
        return [
            f"{len(places)} entities {what}: {first_few(rows, len(rows))}."
            for what, places in places_of.items()
            if (rows := list(dict.fromkeys(places)))
        ]


class Masking(Featurizer):
    """Fill-mask: trains on plain text, and masks different tokens in each epoch."""

    def train_rows(self, example: Example) -> list[TrainRow]:
        tensorizer = self.task.tensorizer
        tokens = tensorizer.tokenize(example.texts["text"])
        # Equal windows leave no short remainder, and need less padding.
        count = max(1, -(-len(tokens) // tensorizer.room(1)))
        spans = windows.sliding(len(tokens), max(1, -(-len(tokens) // count)), 0)
        rows = (tensorizer.join(tokens[span]) for span in spans)
        return [TrainRow(row, {}) for row in rows if len(self._known(row))]

    def for_epoch(self, item: TrainRow, seed: Sequence[int]) -> TrainRow:
        random, row = np.random.default_rng(seed), item.row
        known = self._known(row)
        count = max(1, round(MASKED_SHARE * len(known)))
        places = np.sort(random.choice(known, count, replace=False))
        chance, ids = random.random(count), row.ids.copy()
        ids[places] = np.select(
            [chance < _MASKED, chance < _MASKED + _SWAPPED],
            [
                self.task.manifest.special_tokens.require_mask(),
                random.integers(self.task.tensorizer.tokenizer.get_vocab_size(), size=count),
            ],
            row.ids[places],
        )
        masked = replace(row, ids=ids, mask_positions=places.tolist())
        return TrainRow(masked, {"labels": row.ids[places]})

    def eval_item(self, example: Example) -> EvalItem:
        special, text = self.task.manifest.special_tokens, example.texts["text"]
        masked = list(masked_rows(self.task.tensorizer, special, text, example.gold))

        def result(outputs: Iterable[Logits]) -> list[Guess]:
            answered = zip(outputs, masked, strict=True)
            return [guess for logits, (_, ids) in answered for guess in guesses(logits, ids)]

        return EvalItem([row for row, _ in masked], result)

    def _known(self, row: TokenSequence) -> Integers:
        unknown_id = self.task.manifest.special_tokens.unknown_id
        return np.flatnonzero((row.sources != SPECIAL) & (row.ids != unknown_id))


FEATURIZERS: dict[heads.HeadKind, type[Featurizer]] = {
    heads.SEQUENCE: WholeTexts,
    heads.TOKEN: TaggedWindows,
    heads.ANSWER: Spans,
    heads.MASK: Masking,
}


def _token_keys(ids: Integers, offsets: Integers) -> Iterable[tuple[int, ...]]:
    """A key for each token. Offsets alone are not unique: tokens may share a character."""
    return zip(ids.tolist(), *offsets.T.tolist(), strict=True)


def _place(context: str, answers: list[Answer]) -> tuple[int, int]:
    """The span of the first answer that occurs in the context.

    Offsets in files are often slightly off, so the nearest match is taken. With no offset, a
    whole word is preferred to a part of one.
    """
    for written, stated in answers:
        text = written.strip()
        starts = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)]
        if not starts:
            continue
        if stated is None:
            word = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context)
            stated = word.start() if word else 0
        _, start = min((abs(start - stated), start) for start in starts)
        return start, start + len(text)
    raise BerthError(f"the answer {shown(answers[0].text)} is not in the context")
