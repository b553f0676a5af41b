"""Works out and checks the default options and named prompts that a new version stores."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import PydanticSerializationError, to_jsonable_python

from berth.errors import BerthError, InvalidRequestError, clip
from berth.repository.layout import Reference, Repository
from berth.repository.manifest import Manifest, read_manifest
from berth.repository.releases import read_release
from berth.tasks import AnyTask, all_tasks, task_of_version
from berth.tasks.detectors import harmful_labels
from berth.tasks.embedding import Embedding
from berth.tasks.limits import RequestLimits
from berth.tasks.multi_vector import MultiVectorEmbedding
from berth.tasks.trial import check_for_any_model, try_options
from berth.tokenization.tensorizer import Tensorizer

logger = logging.getLogger(__name__)

# Example values for the options that select a task such as zero-shot or rerank.
_TRIAL_OPTIONS: dict[str, Any] = {"labels": ["a", "b"], "query": "a"}


@dataclass(frozen=True)
class Changes:
    """The defaults and named prompts that one command sets. None removes a stored value."""

    defaults: dict[str, Any]
    prompts: dict[str, str | None]
    flags_detectors: bool = True
    """Whether a detector that stores no `flag` gets one, as it does at export."""

    @classmethod
    def of(
        cls, defaults: Mapping[str, Any] | None, prompts: Mapping[str, str | None] | None
    ) -> Self:
        """Refuses values that are wrong for any model, before a download or training starts."""
        try:
            given = to_jsonable_python(dict(defaults or {}))
        except PydanticSerializationError as error:
            raise BerthError(f"a default must be a JSON value: {error}") from None
        given = {key.replace("-", "_"): value for key, value in given.items()}
        _refuse_unknown(given, [task for task in all_tasks() if task.runs_model], "no task has")
        # An empty `prompt` is a value: it turns the checkpoint's default prompt off.
        own = {k: None if v == "" and k != "prompt" else v for k, v in given.items()}
        try:
            for key, value in own.items():
                if value is not None:
                    check_for_any_model({key: value})
        except InvalidRequestError as error:
            raise BerthError(f"--default {error}") from None
        for name, text in (prompts or {}).items():
            if not (name and isinstance(name, str) and isinstance(text, str | None)):
                raise BerthError("a named prompt needs a name and a text, such as query='query: '.")
        return cls(own, {name: text or None for name, text in (prompts or {}).items()})

    def applied(self, manifest: Manifest, earlier: Manifest | None) -> Manifest:
        """Returns `manifest` with `earlier`'s defaults and prompts and these changes, unchecked."""
        kept = earlier.defaults if earlier else {}
        defaults = _changed(kept, self.defaults)
        if harmful := harmful_labels(manifest):
            if "flag" in self.defaults:
                defaults.setdefault("flag", [])  # So that the next export does not add it again.
            elif self.flags_detectors and not (earlier and _has_own_flag(earlier)):
                defaults["flag"] = harmful
        return manifest.storing(
            defaults, _changed(earlier.prompts if earlier else {}, self.prompts)
        )

    def are_in(self, manifest: Manifest) -> bool:
        """Whether making these changes to the version would change nothing."""
        changed = self.applied(manifest, manifest)
        return (changed.defaults, changed.prompts) == (manifest.defaults, manifest.prompts)

    def checked(
        self, manifest: Manifest, earlier: Manifest | None, tensorizer: Tensorizer
    ) -> Manifest:
        """As `applied`, but refuses what would make a request with no options fail."""
        if earlier:
            self._refuse_other_models_prompts(manifest, earlier)
        manifest = self.applied(manifest, earlier)
        if manifest.prompts and manifest.vectors is None:
            raise BerthError(f"--named-prompt is for embedders, not for {manifest.task}.")
        is_multi_vector = manifest.task == MultiVectorEmbedding.name
        if is_multi_vector and manifest.prompts.keys() - {"query", "document"}:
            raise BerthError("a multi-vector model has only the prompts query and document.")
        tasks = _tasks_of(manifest)
        _refuse_unknown(manifest.defaults, tasks, "this model does not have")
        try:
            for task in tasks:
                for options in _trials(task, manifest):
                    try_options(task(manifest, tensorizer), options, RequestLimits())
        except InvalidRequestError as error:
            raise BerthError(self._explained(error, manifest)) from None
        return manifest

    def _refuse_other_models_prompts(self, manifest: Manifest, earlier: Manifest) -> None:
        """Refuses to carry stored prompts over to a different hub model.

        A local folder keeps them, since it is usually a fine-tune of the same model.
        """
        ours, theirs = manifest.source, earlier.source
        if ours.paths or ours.id.lower() == theirs.id.lower() or ours.revision == theirs.revision:
            return
        flags = [f"--named-prompt {name}=" for name in earlier.prompts if name not in self.prompts]
        if earlier.defaults.get("prompt") and "prompt" not in self.defaults:
            flags.append("--default prompt=")
        if flags:
            raise BerthError(
                f"the stored prompts were written for {theirs.id}, and {ours.id} may need others. "
                f"Give each a text, or leave it empty to remove it: {' '.join(flags)}"
            )

    def _explained(self, error: InvalidRequestError, manifest: Manifest) -> str:
        key, cause = error.field or "", str(error).removesuffix(".")
        if key in self.defaults or key not in manifest.defaults:
            return f"cannot store {cause}."
        return (
            f"the new version cannot keep the stored default {cause}. Give another with "
            f"--default {key}=VALUE, or remove it with --default {key}="
        )


def carried_from(repository: Repository, name: str) -> Manifest | None:
    """The version whose defaults a new export keeps: the live one, or else the newest."""
    lineage: list[int] = []
    with suppress(BerthError):
        lineage = read_release(repository, name).lineage
    for version in [*lineage, *reversed(repository.versions(name))]:
        with suppress(BerthError):  # A damaged version must not block its replacement.
            return read_manifest(repository.version_folder(name, version))
    return None


def describe_stored(manifest: Manifest) -> str:
    """Describes the stored defaults and prompts as KEY=VALUE pairs, without shell quoting."""
    stored = {"Defaults": manifest.defaults, "Named prompts": manifest.prompts}
    parts = [
        f"{title}: " + ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in own.items())
        for title, own in stored.items()
        if own
    ]
    return f"{'. '.join(parts)}." if parts else "It stores no defaults."


def report_stored(version: Reference, manifest: Manifest) -> None:
    if manifest.defaults or manifest.prompts:
        logger.info("%s: %s", version, describe_stored(manifest))
    if manifest.defaults.get("flag") == harmful_labels(manifest) != []:
        logger.info(
            "%s is a detector, so it looks for those labels in each passage of a text. To judge "
            "only whole texts: berth configure %s --default flag=",
            *(version, version.name),
        )
    if manifest.task == Embedding.name and not any(manifest.all_prompts.values()):
        logger.info(
            "%s has no prompts, so input_type changes nothing. If its model card asks for "
            "prefixes, as E5's does: berth configure %s --named-prompt 'query=query: ' "
            "--named-prompt 'passage=passage: '",
            *(version, version.name),
        )


def _has_own_flag(manifest: Manifest) -> bool:
    """Whether the version stores a `flag` that its owner chose, and not the one export gave it."""
    flag = manifest.defaults.get("flag")
    return flag is not None and not (flag and flag == harmful_labels(manifest))


def _changed(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in {**stored, **changes}.items() if value is not None}


def _tasks_of(manifest: Manifest) -> list[type[AnyTask]]:
    """The tasks that requests can ask of the version."""
    fitting = (t for t in all_tasks() if t.runs_model and not t.why_unsupported(manifest))
    # Stored `labels` replace classification with zero-shot, where the model can serve that.
    owns = ((task, task_of_version(task, manifest)) for task in fitting)
    return list(dict.fromkeys(task if own.why_unsupported(manifest) else own for task, own in owns))


def _trials(task: type[AnyTask], manifest: Manifest) -> Iterator[dict[str, Any]]:
    is_needed = task.chosen_by and task.chosen_by not in manifest.defaults
    yield {task.chosen_by: _TRIAL_OPTIONS[task.chosen_by]} if is_needed else {}
    if "prompt" in task.options():
        yield from ({"prompt": text} for text in manifest.prompts.values())
    elif task is MultiVectorEmbedding:
        yield from ({"input_type": name} for name in manifest.prompts)


def _refuse_unknown(defaults: Mapping[str, Any], tasks: list[type[AnyTask]], lacks: str) -> None:
    # A query is an input, and only looks like an option.
    known = sorted({name for task in tasks for name in task.options()} - {"query"})
    for key in sorted(defaults.keys() - set(known)):
        raise BerthError(
            f"cannot store a default for {clip(key)!r}: {lacks} such an option. "
            f"Options: {', '.join(known)}."
        )
