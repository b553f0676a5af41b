"""Checks the options of a run before a model's weights are loaded."""

from pathlib import Path

from pydantic import ValidationError

from berth.engine.model import load_tensorizer
from berth.errors import BerthError, InvalidRequestError, WrongTaskError
from berth.library.runner import NO_LIMITS, Options
from berth.repository.manifest import Manifest
from berth.tasks import TASKS, AnyTask, all_tasks, task_for
from berth.tasks.base import Request, RequestBudget, item_of
from berth.tasks.fill_mask import UNIVERSAL_MASK

# A word may be one token after a space and not without one, or the other way round.
_TRIAL_TEXTS = (f"a {UNIVERSAL_MASK}", UNIVERSAL_MASK)


def check_for_any_model(options: Options) -> None:
    """What is wrong whatever the task, such as a `top_k` of 0, need not wait for an export."""
    faults = []
    for task in (task for task in all_tasks() if options.keys() <= task.options().keys()):
        try:
            _request(task, options, _TRIAL_TEXTS[0])
        except InvalidRequestError as error:
            faults.append(error)
        else:
            return
    if faults and faults[0].field in options:
        raise faults[0]


def checked_task(name: str, folder: Path, manifest: Manifest, options: Options) -> type[AnyTask]:
    """The task that `options` ask of the version in `folder`, if it can honour them."""
    if manifest.task not in TASKS:
        raise BerthError(f"this Berth does not know the task {manifest.task}. Upgrade it.")
    task = task_for(manifest.task, options)
    if reason := task.why_unsupported(manifest):
        raise WrongTaskError(f"{name} {reason}")
    if foreign := sorted(options.keys() - task.options().keys()):
        raise InvalidRequestError(f"does not apply to {task.name}.", field=foreign[0], joiner=" ")
    if options:
        _try(task(manifest, load_tensorizer(folder, manifest)), options)
    return task


def _try(task: AnyTask, options: Options) -> None:
    """Some options, such as `targets`, are checked only as an input is encoded."""
    faults = []
    for text in _TRIAL_TEXTS:
        request, budget = _request(type(task), options, text), RequestBudget(NO_LIMITS)
        task.check_options(request, budget)
        try:
            task.encode(request.inputs[0], request, budget)
        except InvalidRequestError as error:
            faults.append(error)
    if len(faults) == len(_TRIAL_TEXTS) and faults[0].field in options:
        raise faults[0]


def _request(task: type[AnyTask], options: Options, text: str) -> Request:
    item = item_of({field: text for field, is_required in task.fields.items() if is_required})
    try:
        return task.request_type.model_validate({**options, "inputs": [item]})
    except ValidationError as error:
        raise InvalidRequestError.from_validation(error) from None
