"""Checks the options of a run before a model's weights are loaded."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from berth.engine.model import load_tensorizer
from berth.errors import BerthError, InvalidRequestError, invalid
from berth.library.runner import Options, supported_task
from berth.repository.manifest import Manifest
from berth.tasks import TASKS, AnyTask, all_tasks
from berth.tasks.base import Request, item_of
from berth.tasks.fill_mask import UNIVERSAL_MASK
from berth.tasks.limits import NO_LIMITS, RequestBudget

# A word may be one token after a space and not without one, or the other way round.
_TRIAL_TEXTS = (f"a {UNIVERSAL_MASK}", UNIVERSAL_MASK)


def check_for_any_model(options: Options) -> None:
    """What is wrong whatever the task, such as a `top_k` of 0, need not wait for an export."""
    tasks = (task for task in all_tasks() if options.keys() <= task.options().keys())
    _refuse_if_all_fail(options, [partial(_request, task, options, "a") for task in tasks])


def checked_task(name: str, folder: Path, manifest: Manifest, options: Options) -> type[AnyTask]:
    """The task that `options` ask of the version in `folder`, if it can honour them."""
    if manifest.task not in TASKS:
        raise BerthError(f"this Berth does not know the task {manifest.task}. Upgrade it.")
    task = supported_task(name, manifest, options)
    if foreign := sorted(options.keys() - task.options().keys()):
        raise InvalidRequestError(f"does not apply to {task.name}.", field=foreign[0], joiner=" ")
    if options:  # Some, such as `targets`, are checked only as an input is encoded.
        bound, budget = task(manifest, load_tensorizer(folder, manifest)), RequestBudget(NO_LIMITS)
        requests = [_request(task, options, text) for text in _TRIAL_TEXTS]
        bound.check_options(requests[0], budget)
        trials = [partial(bound.encode, each.inputs[0], each, budget) for each in requests]
        _refuse_if_all_fail(options, trials)
    return task


def _refuse_if_all_fail(options: Options, trials: Sequence[Callable[[], object]]) -> None:
    faults = []
    for trial in trials:
        try:
            trial()
            return
        except InvalidRequestError as error:
            faults.append(error)
    if faults and faults[0].field in options:
        raise faults[0]


def _request(task: type[AnyTask], options: Options, text: str) -> Request:
    item = item_of({field: text for field, is_required in task.fields.items() if is_required})
    try:
        return task.request_type.model_validate({**options, "inputs": [item]})
    except ValidationError as error:
        raise invalid(error) from None
