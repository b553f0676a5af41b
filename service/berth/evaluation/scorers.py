"""The table of scorers."""

from typing import Any

from berth.errors import BerthError
from berth.evaluation.answers import Answers
from berth.evaluation.classification import OneLabel
from berth.evaluation.correlation import Scores, Similarities
from berth.evaluation.entities import Entities
from berth.evaluation.examples import Scorer
from berth.evaluation.labels import Labels
from berth.evaluation.masks import Masks
from berth.evaluation.retrieval import MaxSimScores
from berth.library.runner import Options
from berth.repository.manifest import Manifest
from berth.tasks import task_for
from berth.tasks.defaults import resolve
from berth.tasks.maxsim import MaxSim

SCORERS: dict[str, type[Scorer[Any]]] = {
    "classification": OneLabel,
    "regression": Scores,
    "question_answering": Answers,
    "fill_mask": Masks,
    "token_classification": Entities,
    "embedding": Similarities,
    "sparse_embedding": Similarities,
    "multi_vector_embedding": MaxSimScores,
}


def scorer_for(task: str, labels: Labels | None = None, multi_label: bool = False) -> Scorer[Any]:
    if task not in SCORERS:
        raise BerthError(f"Berth has no metrics for {task}. It scores: {', '.join(SCORERS)}.")
    return SCORERS[task].for_model(labels or Labels(), multi_label)


def label_names(manifest: Manifest, options: Options) -> list[str]:
    """The labels to score: the model's own, or for zero-shot and GLiNER, the `labels` option."""
    names = list(_with_defaults(manifest, options).get("labels", manifest.labels))
    if manifest.spans and not names:
        raise BerthError("a GLiNER model needs the kinds of entity to find. Give --labels A,B.")
    return names


def scorer_of_run(manifest: Manifest, labels: Labels, options: Options) -> Scorer[Any]:
    resolved = _with_defaults(manifest, options)
    multi_label = resolved.get("multi_label", manifest.multi_label and "labels" not in resolved)
    # With a query, a multi-vector model gives one score for a text, as a cross-encoder does.
    task = "regression" if task_for(manifest, options) is MaxSim else manifest.task
    scorer = scorer_for(task, labels, multi_label)
    # Masks are scored on the model's own outputs, which no stored default changes.
    scorer.use_options(options if isinstance(scorer, Masks) else resolved)
    scorer.own_labels = Labels(label_names(manifest, options))
    return scorer


def _with_defaults(manifest: Manifest, options: Options) -> Options:
    resolved = resolve(task_for(manifest, options), options, manifest)
    return {name: value for name, value in resolved.items() if value is not None}
