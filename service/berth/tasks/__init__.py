"""One module per task: its request, its result, and how it encodes and decodes."""

from collections.abc import Container
from typing import Any

from berth.tasks.base import Task
from berth.tasks.classification import Classification
from berth.tasks.embedding import Embedding
from berth.tasks.entities import Entities
from berth.tasks.fill_mask import FillMask
from berth.tasks.question_answering import QuestionAnswering
from berth.tasks.regression import Regression
from berth.tasks.rerank import Rerank
from berth.tasks.zero_shot import ZeroShot

AnyTask = Task[Any, Any, Any]

_EXPORTED: list[type[AnyTask]] = [
    Classification,
    Regression,
    QuestionAnswering,
    FillMask,
    Entities,
    Embedding,
]
# These run on another task's model, and are chosen by an option that only they have.
_BY_OPTION: dict[str, type[AnyTask]] = {"labels": ZeroShot, "query": Rerank}

TASKS = {task.name: task for task in _EXPORTED}
"""What a model can be exported for."""
ROUTED = [task for task in (*_EXPORTED, *_BY_OPTION.values()) if task.route]


def task_for(model_task: str, options: Container[str]) -> type[AnyTask]:
    """For callers that name a model and not a route."""
    for option, task in _BY_OPTION.items():
        if option in options and task.runs_on == model_task:
            return task
    return TASKS[model_task]
