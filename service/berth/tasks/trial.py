"""Tries options on a made-up input, so that a mistake is found before any real input is read."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from berth.errors import InvalidRequestError
from berth.tasks import AnyTask, all_tasks
from berth.tasks.base import Request, item_of, validate
from berth.tasks.defaults import Options, resolve
from berth.tasks.fill_mask import UNIVERSAL_MASK
from berth.tasks.limits import RequestBudget, RequestLimits

# A word may be one token after a space and not without one, or the other way round.
_TRIAL_TEXTS = (f"a {UNIVERSAL_MASK}", UNIVERSAL_MASK)


def check_for_any_model(options: Options) -> None:
    """Refuse options that no task accepts, such as a `top_k` of 0, before a slow export."""
    tasks = (task for task in all_tasks() if options.keys() <= task.options().keys())
    _refuse_if_all_fail(options, [partial(_request, task, options, "a") for task in tasks])


def try_options(
    task: AnyTask, options: Options, limits: RequestLimits, other_labels: Collection[str] = ()
) -> None:
    """Raise the error that a request with `options` and the version's defaults would get."""
    resolved, budget = resolve(type(task), options, task.manifest), RequestBudget(limits)
    requests = [_request(type(task), resolved, text) for text in _TRIAL_TEXTS]
    task.check_options(requests[0], budget)
    task.check_labels(requests[0], other_labels)
    # Some, such as `targets`, are checked only as an input is encoded.
    trials = [partial(task.encode, each.inputs[0], each, budget) for each in requests]
    _refuse_if_all_fail(resolved, trials)


def _refuse_if_all_fail(options: Options, trials: Sequence[Callable[[], object]]) -> None:
    faults = []
    for trial in trials:
        try:
            trial()
            return
        except InvalidRequestError as error:
            faults.append(error)
    if faults and faults[0].field in (None, *options):
        raise faults[0]


def _request(task: type[AnyTask], options: Options, text: str) -> Request:
    item = item_of({field: text for field, is_required in task.fields.items() if is_required})
    return validate(task.request_type, {**options, "inputs": [item]})
