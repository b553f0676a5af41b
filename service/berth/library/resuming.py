"""What must be the same for `berth predict --resume` to carry on."""

from collections.abc import Mapping
from typing import Any

from berth.files.journal import Implied
from berth.files.reading import DataFile
from berth.repository.manifest import Manifest, sha256

# Every other field counts, and so will any that is added.
_CHANGE_NO_ANSWER = {"exported_by", "created", "source", "settings", "probes", "checks"}
# Berth 0.1.0 recorded only these.
_FIRST_RECORDED = {"checksums", "labels", "task", "multi_label", "limits"}


def describe_run(source: DataFile, options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "input": sha256(source.path) if source.path and source.can_be_reread else None,
        "options": {key: value for key, value in options.items() if key != "no_header" or value},
    }


def describe_model(manifest: Manifest) -> dict[str, Any]:
    rest = manifest.model_dump(exclude=_FIRST_RECORDED | _CHANGE_NO_ANSWER, exclude_defaults=True)
    # With neither of these, the rest follows from the files that have checksums.
    is_implied = not rest.keys() & {"vectors", "tokenizing"}
    return {
        "model": manifest.model_dump(include=_FIRST_RECORDED),
        "prompts and model settings": Implied(rest) if is_implied else rest,
    }
