"""Finds the labels that a trained classifier never gives."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from berth.tasks.logits import Logits
from berth.training.corpus import Corpus
from berth.training.split import labels_of
from berth.training.training_set import Batch, TrainingSet

_ROWS_TRIED = 16


def never_predicted(
    corpus: Corpus, dataset: TrainingSet, run: Callable[[Batch], Logits]
) -> list[str]:
    """On the held-out rows. A label too rare to be among them is tried on its training rows."""
    predicted = _labels_in(result for _, result in dataset.answers(run))
    tested = {label for example in corpus.held_out.examples for label in labels_of(example)}
    for label in set(corpus.labels) - predicted - tested:
        own = (example for example in corpus.training.examples if label in labels_of(example))
        items = list(map(dataset.featurizer.eval_item, islice(own, _ROWS_TRIED)))
        predicted |= _labels_in(dataset.results(run, items)) & {label}
    return [label for label in corpus.labels if label not in predicted]


def _labels_in(results: Iterable[Any]) -> set[str]:
    return {label for result in results for label in result.get("labels", [result["label"]])}
