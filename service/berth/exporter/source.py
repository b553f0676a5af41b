"""Finds a checkpoint: in a local folder, or on the Hugging Face Hub."""

import hashlib
import re
from pathlib import Path

import httpx2
from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download

from berth.errors import BerthError, first_line
from berth.repository.manifest import Source, sha256

# Only data: no pickle and no code is ever fetched.
_MODEL_FILES = [
    "config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    # sentence-transformers keeps each module in a numbered folder.
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
]
_OTHER_FOLDERS = ["[!0-9]*/*", "*/*/*"]
_COMMIT = re.compile(r"[0-9a-f]{40}")


def pinned_commit(source: str) -> str | None:
    """The commit in `ID@COMMIT`, which identifies a checkpoint without asking the hub."""
    revision = source.partition("@")[2]
    return revision if _COMMIT.fullmatch(revision) and not Path(source).is_dir() else None


def locate(source: str) -> tuple[Path, Source]:
    """The folder that holds the checkpoint, downloaded if need be, and what identifies it."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder, Source(id=source, revision=_fingerprint(folder))
    if folder.exists():
        raise BerthError(f"{source} is a file. Give the folder that holds config.json.")
    if source.startswith((".", "/", "~")):
        raise BerthError(f"there is no folder {source}.")
    hub_id, _, revision = source.partition("@")
    snapshot = _download(hub_id, revision or None)
    return snapshot, Source(id=hub_id, revision=snapshot.name)


def _fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted({path for pattern in _MODEL_FILES for path in folder.glob(pattern)}):
        if path.is_file():
            digest.update(f"{path.relative_to(folder).as_posix()} {sha256(path)}\n".encode())
    return f"sha256:{digest.hexdigest()}"


def _download(hub_id: str, revision: str | None) -> Path:
    try:
        return Path(
            snapshot_download(
                hub_id,
                revision=revision,
                allow_patterns=_MODEL_FILES,
                ignore_patterns=_OTHER_FOLDERS,
            )
        )
    except hub_errors.HFValidationError as error:
        raise BerthError(
            f"{hub_id} is neither a folder nor a hub id such as OWNER/NAME."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise BerthError(f"{hub_id} has no revision {revision} on the hub.") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise BerthError(
            f"{hub_id} is not a folder, and the hub does not give out a model of that id. "
            "Check the spelling; for a private or gated model, set HF_TOKEN."
        ) from error
    except (hub_errors.LocalEntryNotFoundError, httpx2.HTTPError) as error:
        raise BerthError(
            f"{hub_id} is not a folder, and cannot be downloaded from the hub: "
            f"{first_line(error.__cause__ or error)}"
        ) from error
