"""Finds a source: a local folder, a model on the Hugging Face Hub, or an ONNX file."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import httpx2
from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download

from berth.errors import BerthError, first_line
from berth.repository.manifest import Source, sha256

# All that goes with a graph, which is everything but the encoder's weights. Never any code.
_TEXT_FILES = [
    "config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
]
# sentence-transformers keeps each module in a numbered folder.
_MODULE_FILES = [
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
]
_SAFETENSORS = ["model*.safetensors", "model.safetensors.index.json"]
_PICKLES = ["pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json"]
_OTHER_FOLDERS = ["[!0-9]*/*", "*/*/*"]
_COMMIT = re.compile(r"[0-9a-f]{40}")


def pinned_commit(source: str) -> str | None:
    """The commit in `ID@COMMIT`, which identifies a checkpoint without asking the hub."""
    revision = source.partition("@")[2]
    return revision if _COMMIT.fullmatch(revision) and not Path(source).is_dir() else None


def locate(source: str, *, weights: bool = True) -> tuple[Path, Source]:
    """The folder that holds the checkpoint, downloaded if need be, and what identifies it."""
    folder = Path(source).expanduser()
    patterns = _TEXT_FILES + _SAFETENSORS if weights else _TEXT_FILES
    if folder.is_dir():
        listing = folder / "modules.json"
        # Without pooling they are not read, so they must not change a cross-encoder's digest.
        if listing.is_file() and b"Pooling" in listing.read_bytes():
            patterns = patterns + _MODULE_FILES
        revision = _fingerprint(folder, patterns + _pickles(folder, weights))
        return folder, Source(id=source, revision=revision)
    if folder.exists():
        raise BerthError(f"{source} is a file. Give the folder that holds config.json.")
    if source.startswith((".", "/", "~")):
        raise BerthError(f"there is no {'folder' if weights else 'file or folder'} {source}.")
    hub_id, _, revision = source.partition("@")
    snapshot = _download(hub_id, revision or None, patterns + _MODULE_FILES)
    if pickles := _pickles(snapshot, weights):
        _download(hub_id, snapshot.name, pickles)
    return snapshot, Source(id=hub_id, revision=snapshot.name)


def locate_onnx(source: str, tokenizer: str | None) -> tuple[Path, Path, Source]:
    """The graph, its tokenizer's file or folder, and what identifies the two together."""
    from berth.exporter.foreign.files import weight_files  # Only this source needs onnx so early.

    path = Path(source).expanduser()
    if not path.is_file():
        raise BerthError(f"there is no file {source}.")
    files = [path, *weight_files(path), *path.parent.glob("config.json")]
    text = Path(tokenizer).expanduser() if tokenizer else path.parent
    if text.is_file():
        files.append(text)
        beside = locate(str(text.parent), weights=False)[1]
    elif text.suffix in (".txt", ".json") and not text.is_dir():
        raise BerthError(f"there is no file {tokenizer}.")
    else:
        text, beside = locate(tokenizer or str(text), weights=False)
    revision = _digest([*map(sha256, files), beside.revision])
    return path, text, Source(id=source, revision=revision)


def _pickles(folder: Path, weights: bool) -> list[str]:
    """A pickle counts only in a folder that has no safetensors."""
    layers = (config.parent for config in folder.glob("[0-9]_Dense/config.json"))
    return [
        (place.relative_to(folder) / pattern).as_posix()
        for place in ([folder, *layers] if weights else layers)
        if not any((place / f"model.safetensors{end}").exists() for end in ("", ".index.json"))
        for pattern in _PICKLES
    ]


def _fingerprint(folder: Path, patterns: list[str]) -> str:
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    return _digest(
        f"{path.relative_to(folder).as_posix()} {sha256(path)}" for path in paths if path.is_file()
    )


def _digest(lines: Iterable[str]) -> str:
    content = "".join(f"{line}\n" for line in lines)
    return f"sha256:{hashlib.sha256(content.encode()).hexdigest()}"


def _download(hub_id: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            snapshot_download(
                hub_id,
                revision=revision,
                allow_patterns=patterns,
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
