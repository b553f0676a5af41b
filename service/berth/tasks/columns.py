"""The plain values of a result: the first columns of a scored file, and gRPC's output tensors."""

from typing import Any

from berth.tasks import AnyTask
from berth.tasks.classification import Classification
from berth.tasks.embedding import Embedding
from berth.tasks.question_answering import QuestionAnswering
from berth.tasks.regression import Regression
from berth.tasks.rerank import Rerank
from berth.tasks.tokenize import Tokenize
from berth.tasks.zero_shot import ZeroShot

_BY_TASK: dict[str, dict[str, type]] = {
    Classification.name: {"label": str, "confidence": float},
    ZeroShot.name: {"label": str, "confidence": float},
    Regression.name: {"score": float},
    Rerank.name: {"score": float},
    QuestionAnswering.name: {"answer": str, "start": int, "end": int, "confidence": float},
    Embedding.name: {"embedding": list},
    Tokenize.name: {"length": int},
}


def columns_of(task: type[AnyTask]) -> dict[str, type]:
    """The names and types of a task's plain values."""
    return _BY_TASK.get(task.name, {})


def flatten(task: type[AnyTask], result: Any) -> dict[str, Any]:
    """A result's plain values. Question answering gives the values of its best answer."""
    if task.name == QuestionAnswering.name:
        confidence = result.get("no_answer_confidence", 0.0)
        none = {"text": "", "start": 0, "end": 0, "confidence": confidence}
        best = next(iter(result["answers"]), none)
        result = {"answer": best["text"], **best}
    return {name: result[name] for name in columns_of(task)}
