"""Fill-mask learns from plain text, with other tokens hidden in each epoch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from berth.evaluation.examples import Example
from berth.evaluation.masks import MASKED_SHARE, Guess, guesses, masked_rows
from berth.tasks.base import Logits
from berth.text import windows
from berth.text.tensorizer import SPECIAL, Row
from berth.text.tokenizer import Integers
from berth.training.lessons import Lesson, Quiz, Teacher

# BERT's recipe: of the chosen tokens these become the mask, these any token, and the rest stay.
_MASKED, _SWAPPED = 0.8, 0.1


class Masking(Teacher):
    def lessons(self, example: Example) -> list[Lesson]:
        tensorizer = self.task.tensorizer
        tokens = tensorizer.tokenize(example.texts["text"])
        # Windows of one size leave no scrap at the end, and need less padding.
        count = max(1, -(-len(tokens) // tensorizer.room(1)))
        spans = windows.sliding(len(tokens), max(1, -(-len(tokens) // count)), 0)
        rows = (tensorizer.join(tokens[span]) for span in spans)
        return [Lesson(row, {}) for row in rows if len(self._known(row))]

    def vary(self, lesson: Lesson, seed: Sequence[int]) -> Lesson:
        random, row = np.random.default_rng(seed), lesson.row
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
        return Lesson(masked, {"labels": row.ids[places]})

    def quiz(self, example: Example) -> Quiz:
        special, text = self.task.manifest.special_tokens, example.texts["text"]
        masked = list(masked_rows(self.task.tensorizer, special, text, example.gold))

        def result(outputs: Iterable[Logits]) -> list[Guess]:
            answered = zip(outputs, masked, strict=True)
            return [guess for logits, (_, ids) in answered for guess in guesses(logits, ids)]

        return Quiz([row for row, _ in masked], result)

    def _known(self, row: Row) -> Integers:
        unknown_id = self.task.manifest.special_tokens.unknown_id
        return np.flatnonzero((row.sources != SPECIAL) & (row.ids != unknown_id))
