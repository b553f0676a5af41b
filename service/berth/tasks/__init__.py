"""One module per task: its request, its result, and how it encodes and decodes."""

from collections.abc import Container, Mapping
from typing import Any

from berth.repository.manifest import Manifest
from berth.tasks.base import ANY_TASK, Task, takes
from berth.tasks.classification import Classification
from berth.tasks.embedding import Embedding
from berth.tasks.entities import Entities
from berth.tasks.fill_mask import FillMask
from berth.tasks.gliner import GlinerEntities
from berth.tasks.maxsim import MaxSim
from berth.tasks.multi_vector import MultiVectorEmbedding
from berth.tasks.question_answering import QuestionAnswering
from berth.tasks.regression import Regression
from berth.tasks.rerank import Rerank
from berth.tasks.sparse import SparseEmbedding
from berth.tasks.tokenize import Tokenize
from berth.tasks.zero_shot import ZeroShot

AnyTask = Task[Any, Any, Any]

TASKS: dict[str, type[AnyTask]] = {
    task.name: task
    for task in (
        Classification,
        Regression,
        QuestionAnswering,
        FillMask,
        Entities,
        Embedding,
        SparseEmbedding,
        MultiVectorEmbedding,
    )
}
"""The tasks that a model can be exported for."""
DERIVED_TASKS: list[type[AnyTask]] = [Tokenize, ZeroShot, Rerank, MaxSim]
"""Tasks that run on a model exported for another task."""


def all_tasks() -> list[type[AnyTask]]:
    return [*TASKS.values(), *DERIVED_TASKS]


def routed_tasks() -> list[type[AnyTask]]:
    return [task for task in all_tasks() if task.route]


def task_for(manifest: Manifest, options: Container[str]) -> type[AnyTask]:
    """The task that `options` select, for callers that name a model and not a route."""
    fitting = (task for task in DERIVED_TASKS if task.runs_on in (manifest.task, ANY_TASK))
    derived = (task for task in fitting if task.chosen_by in options)
    return next(derived, None) or task_of_version(TASKS[manifest.task], manifest)


def task_of_version(task: type[AnyTask], manifest: Manifest) -> type[AnyTask]:
    """The class that does `task` on this version.

    A multi-vector model reranks by MaxSim, and GLiNER scores spans. A version that stores `labels`
    is a zero-shot classifier on every route.
    """
    if (task.name, manifest.task) == (MaxSim.name, MaxSim.runs_on):
        return MaxSim
    if manifest.spans and task is Entities:
        return GlinerEntities
    is_zero_shot = ZeroShot.chosen_by in manifest.defaults and task.name == ZeroShot.runs_on
    return ZeroShot if is_zero_shot else task


def without_off_switch(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop `tokenize` if it is false or null, since its mere presence selects that task."""
    name = Tokenize.chosen_by
    return {k: v for k, v in options.items() if k != name or v not in (None, False)}


def json_options() -> set[str]:
    """The options that take a list or an object, which some callers pass as JSON text."""
    options = (option for task in all_tasks() for option in task.options().items())
    return {name for name, f in options if takes(list, f.annotation) or takes(dict, f.annotation)}
