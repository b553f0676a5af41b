"""The table of scorers."""

from typing import Any

from berth.evaluation.answers import Answers
from berth.evaluation.classification import ManyLabels, OneLabel, YesOrNo
from berth.evaluation.correlation import Scores, Similarities
from berth.evaluation.entities import Entities
from berth.evaluation.examples import Scorer
from berth.evaluation.labels import Labels
from berth.evaluation.masks import Masks

_SCORERS: dict[str, type[Scorer[Any]]] = {
    "classification": OneLabel,
    "regression": Scores,
    "question_answering": Answers,
    "fill_mask": Masks,
    "token_classification": Entities,
    "embedding": Similarities,
}


def scorer_for(task: str, labels: Labels | None = None, multi_label: bool = False) -> Scorer[Any]:
    labels = labels or Labels()
    if task == "classification" and multi_label:
        return ManyLabels(labels)
    if task == "classification" and len(labels.names) == 1:
        return YesOrNo(labels)
    return _SCORERS[task](labels)
