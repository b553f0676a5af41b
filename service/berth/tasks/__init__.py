"""One module per task: its request, its result, and how it encodes and decodes."""

from typing import Any

from berth.tasks.base import Task
from berth.tasks.classification import Classification
from berth.tasks.fill_mask import FillMask
from berth.tasks.question_answering import QuestionAnswering
from berth.tasks.regression import Regression

AnyTask = Task[Any, Any, Any]

_ALL: list[type[AnyTask]] = [Classification, Regression, QuestionAnswering, FillMask]

TASKS = {task.name: task for task in _ALL}
