"""What must be the same for `berth predict --resume` to carry on."""

from typing import Any

from berth.files.reading import DataFile
from berth.repository.manifest import Manifest, sha256

# The manifest fields that affect no answer. All others must match, including any added later.
_CHANGE_NO_ANSWER = {
    "exported_by",
    "created",
    "source",
    "settings",
    "probes",
    "checks",
    "configured",
}


def describe_input(source: DataFile) -> dict[str, Any]:
    if source.captured:
        return {"input": source.captured.digest()}
    digest = sha256(source.path) if source.path and source.can_be_reread else None
    return {"input": digest}


def describe_model(manifest: Manifest) -> dict[str, Any]:
    return {"model": manifest.model_dump(exclude=_CHANGE_NO_ANSWER)}
