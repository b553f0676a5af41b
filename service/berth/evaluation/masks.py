"""Masked-token accuracy and perplexity."""

import math
import random
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from berth.errors import BerthError
from berth.evaluation.examples import Example, Metrics, Scorer, Texts, named, texts_of
from berth.files.cells import unpacked
from berth.files.columns import SINGLES
from berth.files.json_text import shown
from berth.files.rows import Cells
from berth.library.runner import Options, Runner
from berth.repository.manifest import SpecialTokens
from berth.tasks import margins
from berth.tasks.fill_mask import UNIVERSAL_MASK
from berth.tasks.logits import Logits
from berth.tokenization import windows
from berth.tokenization.tensorizer import Tensorizer, TokenSequence
from berth.tokenization.tokenizer import Integers, Tokens

MASKED_SHARE = 0.15

_MASK = re.compile(f"{re.escape(UNIVERSAL_MASK)}|<mask>")

Blanks = list[tuple[int, int]]


class Guess(NamedTuple):
    """How a model did on one masked token."""

    right: bool
    loss: float
    """The cross-entropy of the true token."""
    token_id: int
    """The model's first choice."""


class Masks(Scorer[Blanks]):
    """Scores fill-mask. Gold is the character spans to mask, or empty to choose them at random.

    A result here is the list that `guesses` makes from a model's outputs for `masked_rows`.
    """

    layouts = (SINGLES, [*named("label", "label", "labels", "answer", "answers", "target"), {}])
    main_metric = "accuracy"

    def is_labelled(self, values: Cells) -> bool:
        return "label" in values or not _MASK.search(str(values["text"]))

    def check_labelled(self, values: Cells) -> None:
        """Accept every row, since a text with no mask needs no label."""

    def read(self, values: Cells) -> tuple[Texts, Blanks]:
        text, *after_masks = _MASK.split(texts_of(values)["text"])
        if not after_masks:
            return {"text": text}, []
        if (cell := unpacked(values.get("label"))) is None:
            raise BerthError("the text has a mask, and no label that says what it hides")
        words = cell if isinstance(cell, list) else [cell]
        if len(words) != len(after_masks) or not all(str(word).strip() for word in words):
            raise BerthError(f"{shown(cell)} is not one word for each of {len(after_masks)} masks")
        blanks = []
        for word, after in zip(map(str, words), after_masks, strict=True):
            blanks.append((len(text), len(text) + len(word)))
            text += word + after
        return texts_of({"text": text}), blanks

    def use_options(self, options: Options) -> None:
        if options:
            raise BerthError(
                "a fill-mask model is scored on its whole vocabulary, with no options."
            )

    def results(
        self, runner: Runner, examples: Iterable[Example], options: Options
    ) -> Iterator[tuple[Example, Any]]:
        """Runs the model directly, since a request cannot mask one token of a word."""
        model, second_pass = runner.model, runner.model.second_pass
        tensorizer, special = model.tensorizer, model.manifest.special_tokens
        for example in examples:
            found = []
            if not example.fault:
                text = example.texts["text"]
                for row, true_ids in masked_rows(tensorizer, special, text, example.gold):
                    logits = model.run([row], intra_op=True)[0]
                    if (
                        second_pass
                        and margins.lead(logits[: len(true_ids)]) < second_pass.threshold
                    ):
                        logits = second_pass.model.run([row], intra_op=True)[0]
                    found += guesses(logits, true_ids)
            yield example, found

    def task_results(self, result: Any) -> list[Any]:
        return [{"masks": [{"candidates": [{"token_id": guess.token_id}]} for guess in result]}]

    def clear(self) -> None:
        self._count, self._right, self._loss = 0, 0, 0.0

    def add(self, gold: Blanks, result: Any) -> bool:
        self._count += len(result)
        self._right += sum(guess.right for guess in result)
        self._loss += sum(guess.loss for guess in result)
        return all(guess.right for guess in result)

    def metrics(self) -> Metrics:
        count, right, loss = self._count, self._right, self._loss
        if not count:
            raise BerthError(
                "there is nothing to mask: the texts have no token that the model knows."
            )
        perplexity = math.exp(min(loss / count, math.log(np.finfo(float).max)))
        return {"accuracy": right / count, "perplexity": perplexity, "masked_tokens": count}


def masked_rows(
    tensorizer: Tensorizer, special: SpecialTokens, text: str, blanks: Blanks
) -> Iterator[tuple[TokenSequence, Integers]]:
    """Rows that cover the text, each with the true ids at its `mask_positions`."""
    tokens = tensorizer.tokenize(text)
    if blanks:
        starts, ends = tokens.offsets.T
        hidden = np.any([(starts < end) & (ends > start) for start, end in blanks], axis=0)
        places = np.flatnonzero(hidden).tolist()
    else:
        # The text is the seed, so the choice depends on neither the order nor the other rows.
        known = np.flatnonzero(tokens.ids != special.unknown_id).tolist()
        count = min(len(known), max(1, round(MASKED_SHARE * len(known))))
        places = sorted(random.Random(text).sample(known, count))
    masked = Tokens(tokens.ids.copy(), tokens.offsets)
    masked.ids[places] = special.require_mask()
    for span, own in windows.around(places, len(tokens), tensorizer.room(1)):
        row = tensorizer.join(masked[span])
        row.mask_positions = row.positions[row.sources == 0][np.array(own) - span.start].tolist()
        yield row, tokens.ids[own]


def guesses(logits: Logits, true_ids: Integers) -> list[Guess]:
    """Score each mask, from `[masks, vocabulary]` logits."""
    shifted = logits[: len(true_ids)] - logits[: len(true_ids)].max(axis=-1, keepdims=True)
    losses = np.log(np.exp(shifted).sum(axis=-1)) - shifted[np.arange(len(true_ids)), true_ids]
    best = shifted.argmax(axis=-1)
    return list(map(Guess, (best == true_ids).tolist(), losses.tolist(), best.tolist()))
