"""A corpus as one model reads it: the Trainer's dataset, and the held-out test."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from berth.errors import BerthError
from berth.evaluation.examples import Metrics
from berth.evaluation.labels import Labels
from berth.evaluation.scorers import scorer_for
from berth.exporter.sources.checkpoint import Checkpoint
from berth.exporter.sources.tokenizer.saved import SavedTokenizer
from berth.exporter.task_config import check_max_length
from berth.repository.manifest import Limits, Manifest
from berth.tasks import TASKS
from berth.tasks.base import Logits
from berth.text.tensorizer import Row, Tensorizer
from berth.training.corpus import Corpus
from berth.training.lessons import Lesson, Spans, Teacher, WholeTexts
from berth.training.masking import Masking
from berth.training.options import TrainOptions
from berth.training.tables import convert_all

logger = logging.getLogger(__name__)

Batch = dict[str, torch.Tensor]

_TEACHERS: dict[str, type[Teacher]] = {
    "classification": WholeTexts,
    "regression": WholeTexts,
    "question_answering": Spans,
    "fill_mask": Masking,
}
_DEFAULT_LENGTH = 512
_BATCH_ROWS, _BATCH_TOKENS = 16, 4096
_NO_TARGET = -100


class Course(torch.utils.data.Dataset[Lesson]):
    """Making one tries every row, so that a bad one is found before any training."""

    def __init__(self, checkpoint: Checkpoint, corpus: Corpus, options: TrainOptions) -> None:
        check_max_length(options.max_length, checkpoint.max_length)
        self.max_length = options.max_length or min(checkpoint.max_length, _DEFAULT_LENGTH)
        self.labels, self.epoch, self._seed = corpus.labels, 0, options.seed
        self.takes_segments = checkpoint.takes_segments(options.task)
        self.teacher = _teacher(
            checkpoint.tokenizer, corpus, options, self.max_length, segments=self.takes_segments
        )
        self._scorer = scorer_for(options.task, Labels(self.labels), options.multi_label)

        training, held_out = corpus.training, corpus.held_out
        taught = convert_all(training.name, training.examples, self.teacher.lessons)
        self.lessons = list(chain.from_iterable(taught))
        if training.examples and not self.lessons:
            raise BerthError(f"{training.name} has no token that the model knows.")
        if cut := sum(any(lesson.row.truncated for lesson in own) for own in taught):
            logger.warning("%d of %d rows are too long, and are cut.", cut, len(taught))

        quizzes = convert_all(held_out.name, held_out.examples, self.teacher.quiz)
        golds = (example.gold for example in held_out.examples)
        self._test = sorted(  # Rows of like length need less padding.
            zip(golds, quizzes, strict=True),
            key=lambda pair: max(map(len, pair[1].rows), default=0),
        )
        longest = max((len(lesson.row) for lesson in self.lessons), default=self.max_length)
        self.batch_size = options.batch_size or max(1, min(_BATCH_ROWS, _BATCH_TOKENS // longest))

    def __len__(self) -> int:
        return len(self.lessons)

    def __getitem__(self, index: int) -> Lesson:
        # Not from the global generator: batches are fetched ahead, which a resumed run would shift.
        return self.teacher.vary(self.lessons[index], (self._seed, self.epoch, index))

    def collate(self, lessons: Sequence[Lesson]) -> Batch:
        batch = self._tensors([lesson.row for lesson in lessons])
        for name in lessons[0].targets:
            targets = [torch.tensor(lesson.targets[name]) for lesson in lessons]
            batch[name] = (
                pad_sequence(targets, batch_first=True, padding_value=_NO_TARGET)
                if targets[0].ndim
                else torch.stack(targets)
            )
        return batch

    def score(self, run: Callable[[Batch], Logits]) -> Metrics:
        """The held-out metrics of a model that gives what an exported graph would."""

        def all_outputs() -> Iterator[Logits]:
            rows = (row for _, quiz in self._test for row in quiz.rows)
            while batch := list(islice(rows, self.batch_size)):
                logits = run(self._tensors(batch))
                check_finite(logits)
                yield from logits

        outputs = all_outputs()
        return self._scorer.score(
            (gold, quiz.result(islice(outputs, len(quiz.rows)))) for gold, quiz in self._test
        )

    def _tensors(self, rows: Sequence[Row]) -> Batch:
        tensors = self.teacher.task.tensorizer.tensorize(rows)
        return {name: torch.from_numpy(tensor) for name, tensor in tensors.items()}


def check_finite(values: Any) -> None:
    if not np.isfinite(values).all():
        raise BerthError("the model's outputs are no longer numbers. Lower --learning-rate.")


def _teacher(
    saved: SavedTokenizer, corpus: Corpus, options: TrainOptions, length: int, *, segments: bool
) -> Teacher:
    optional = {"token_type_ids": segments, "mask_positions": options.task == "fill_mask"}
    tensorizer = Tensorizer(
        saved.for_task(options.task),
        max_length=length,
        pad_id=saved.special_tokens.pad_id,
        input_names=[name for name, taken in optional.items() if taken],
        **saved.tokenizing().model_dump(),
    )
    # There is no graph yet. This is all of a manifest that a task reads.
    manifest = Manifest.model_construct(
        task=options.task,
        labels=corpus.labels,
        multi_label=options.multi_label,
        limits=Limits(max_length=length),
        special_tokens=saved.special_tokens,
    )
    examples = chain(corpus.training.examples, corpus.held_out.examples)
    unanswerable = options.task == "question_answering" and not all(e.gold for e in examples)
    task = TASKS[options.task](manifest, tensorizer)
    return _TEACHERS[options.task](task, {"allow_no_answer": True} if unanswerable else {})
