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

SCORERS: dict[str, type[Scorer[Any]]] = {
    "classification": OneLabel,
    "regression": Scores,
    "question_answering": Answers,
    "fill_mask": Masks,
    "token_classification": Entities,
    "embedding": Similarities,
}


def scorer_for(task: str, labels: Labels | None = None, multi_label: bool = False) -> Scorer[Any]:
    if task not in SCORERS:
        raise BerthError(f"Berth has no metrics for {task}. It scores: {', '.join(SCORERS)}.")
    return SCORERS[task].for_model(labels or Labels(), multi_label)
