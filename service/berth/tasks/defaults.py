"""Where an option's value comes from: the request, the version's defaults, or the task."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from berth.repository.manifest import Manifest
from berth.repository.prompts import prompt_of_type
from berth.tasks import AnyTask

Options = Mapping[str, Any]

_PROMPT_CHOICES = {"prompt", "prompt_name", "input_type"}
_DOCUMENT_BOUNDS = {"max_document_tokens", "max_document_windows"}


def resolve(
    task: type[AnyTask], request: Options, manifest: Manifest, route: Options | None = None
) -> dict[str, Any]:
    """The request, with the version's stored defaults for the options that it leaves out.

    `route` has the defaults of another service's API, which the stored ones override.
    The request need not be valid.
    """
    known, resolved = _option_names(task), dict[str, Any]()
    for defaults in (route, manifest.defaults):
        if own := defaults and {name: value for name, value in defaults.items() if name in known}:
            resolved = _overridden(resolved, _with_overflow(own, task), manifest)
    request = _with_overflow(request, task)
    return _overridden(resolved, request, manifest) if resolved else dict(request)


def _overridden(defaults: Options, given: Options, manifest: Manifest) -> dict[str, Any]:
    """`given`, and the `defaults` that do not conflict with it. A null overrides nothing."""
    stated = {name: value for name, value in given.items() if value is not None}
    if isinstance(labels := stated.get("labels"), list):
        stated = _about(labels, defaults) | stated
    conflicts = _conflicts(defaults, stated, manifest)
    kept = {name: value for name, value in defaults.items() if name not in conflicts}
    return {**given, **kept, **stated}


def asks_for_windows(options: Options) -> bool:
    return bool(options.get("window") or options.get("aggregate") or options.get("return_windows"))


def implied_overflow(options: Options) -> str | None:
    """The `overflow` that other options imply, as `truncation_side` implies "truncate"."""
    if asks_for_windows(options):
        return "window"
    return "truncate" if options.get("truncation_side") else None


def _with_overflow(options: Options, task: type[AnyTask]) -> Options:
    overflow = options.get("overflow") is None and implied_overflow(options)
    is_taken = overflow and "overflow" in _option_names(task)
    return {**options, "overflow": overflow} if is_taken else options


def _conflicts(defaults: Options, stated: Options, manifest: Manifest) -> set[str]:
    """The names of the defaults that `stated` rules out."""
    conflicts: set[str] = set()
    is_typed = prompt_of_type(str(stated.get("input_type", "")), manifest.all_prompts) is not None
    if is_typed or "prompt" in stated or "prompt_name" in stated:
        conflicts |= _PROMPT_CHOICES
    overflow = stated.get("overflow")
    if overflow in ("truncate", "error"):
        conflicts |= {"aggregate", "return_windows", "max_document_windows"}
    if overflow in ("window", "error") or stated.keys() & _DOCUMENT_BOUNDS:
        conflicts |= _DOCUMENT_BOUNDS
    # With `flag`, `window` sizes the passages, and says nothing of how the whole text is read.
    is_flagging = stated.get("flag", defaults.get("flag"))
    if not is_flagging and (defaults.get("flag") or overflow in ("truncate", "error")):
        conflicts.add("window")
    return conflicts


def _about(labels: list[Any], defaults: Options) -> dict[str, Any]:
    """Narrow the default `flag` and `threshold` to the labels that a request brings."""
    narrowed: dict[str, Any] = {}
    if flag := defaults.get("flag"):
        narrowed["flag"] = [label for label in flag if label in labels]
    if isinstance(by_label := defaults.get("threshold"), dict):
        narrowed["threshold"] = {k: least for k, least in by_label.items() if k in labels} or None
    return narrowed


@cache
def _option_names(task: type[AnyTask]) -> frozenset[str]:
    return frozenset(task.options())
