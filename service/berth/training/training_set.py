"""A tokenized corpus: the Trainer's dataset, and the held-out items."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from berth.tasks import heads
from berth.tasks.logits import Logits
from berth.tokenization.tensorizer import Tensorizer, TokenSequence, pack
from berth.training.corpus import Corpus
from berth.training.featurizers import FEATURIZERS, NO_TARGET, EvalItem, Featurizer, TrainRow
from berth.training.options import TrainOptions
from berth.training.tables import convert_all

logger = logging.getLogger(__name__)

Batch = dict[str, torch.Tensor]

_DEFAULT_LENGTH = 512
_BATCH_ROWS, _BATCH_TOKENS = 16, 4096


class TrainingSet(torch.utils.data.Dataset[TrainRow]):
    """Featurizes every example at once, so that a bad one is found before training starts."""

    def __init__(self, checkpoint: Checkpoint, corpus: Corpus, options: TrainOptions) -> None:
        check_max_length(options.max_length, checkpoint.max_length)
        self.max_length = options.max_length or min(checkpoint.max_length, _DEFAULT_LENGTH)
        self.labels, self.epoch, self._seed = corpus.labels, 0, options.seed
        self.takes_token_types = checkpoint.takes_token_types(options.task)
        self.featurizer = _featurizer(
            checkpoint.tokenizer, corpus, options, self.max_length, segments=self.takes_token_types
        )
        self.scorer = scorer_for(options.task, Labels(self.labels), options.multi_label)

        training, held_out = corpus.training, corpus.held_out
        per_example = convert_all(training.name, training.examples, self.featurizer.train_rows)
        self.items = list(chain.from_iterable(per_example))
        if training.examples and not self.items:
            raise BerthError(f"{training.name} has no token that the model knows.")
        if cut := sum(any(item.row.truncated for item in own) for own in per_example):
            logger.warning("%d of %d rows are too long, and are truncated.", cut, len(per_example))
        for warning in self.featurizer.warnings():
            logger.warning("%s", warning)

        eval_items = convert_all(held_out.name, held_out.examples, self.featurizer.eval_item)
        golds = (example.gold for example in held_out.examples)
        self._test = sorted(  # Rows of like length need less padding.
            zip(golds, eval_items, strict=True),
            key=lambda pair: max(map(len, pair[1].rows), default=0),
        )
        longest = max((len(item.row) for item in self.items), default=self.max_length)
        self.batch_size = options.batch_size or max(1, min(_BATCH_ROWS, _BATCH_TOKENS // longest))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> TrainRow:
        # Not from the global generator: batches are fetched ahead, which a resumed run would shift.
        return self.featurizer.for_epoch(self.items[index], (self._seed, self.epoch, index))

    def collate(self, items: Sequence[TrainRow]) -> Batch:
        batch = self._tensors([item.row for item in items])
        for name in items[0].targets:
            targets = [torch.tensor(item.targets[name]) for item in items]
            batch[name] = (
                pad_sequence(targets, batch_first=True, padding_value=NO_TARGET)
                if targets[0].ndim
                else torch.stack(targets)
            )
        return batch

    def outputs(
        self, run: Callable[[Batch], Logits], rows: Iterable[TokenSequence]
    ) -> Iterator[Logits]:
        """Yields each row's logits. `run` returns what an exported graph would."""
        rows = iter(rows)
        while batch := list(islice(rows, self.batch_size)):
            logits = run(self._tensors(batch))
            check_finite(logits)
            yield from logits

    def results(self, run: Callable[[Batch], Logits], items: Sequence[EvalItem]) -> list[Any]:
        outputs = self.outputs(run, (row for item in items for row in item.rows))
        return [item.result(islice(outputs, len(item.rows))) for item in items]

    def answers(self, run: Callable[[Batch], Logits]) -> list[tuple[Any, Any]]:
        """For each held-out example, the right result and the model's."""
        results = self.results(run, [item for _, item in self._test])
        return list(zip((gold for gold, _ in self._test), results, strict=True))

    def score(self, run: Callable[[Batch], Logits]) -> Metrics:
        return self.scorer.score(self.answers(run))

    def _tensors(self, rows: Sequence[TokenSequence]) -> Batch:
        tensors = self.featurizer.task.tensorizer.tensorize(pack(rows))
        return {name: torch.from_numpy(tensor) for name, tensor in tensors.items()}


def check_finite(values: Any) -> None:
    if not np.isfinite(values).all():
        raise BerthError("the model's outputs are NaN or infinite. Lower --learning-rate.")


def _featurizer(
    saved: SavedTokenizer, corpus: Corpus, options: TrainOptions, length: int, *, segments: bool
) -> Featurizer:
    optional = {"token_type_ids": segments, "mask_positions": options.kind.head is heads.MASK}
    tensorizer = Tensorizer(
        saved.for_task(options.task),
        max_length=length,
        pad_id=saved.special_tokens.pad_id,
        input_names=[name for name, taken in optional.items() if taken],
        **saved.tokenizing().model_dump(exclude_none=True),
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
    return FEATURIZERS[options.kind.head](options.kind(manifest, tensorizer), examples)
