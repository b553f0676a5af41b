"""Finds a source: a local folder, a model on the Hugging Face Hub, or an ONNX file."""

import glob
import hashlib
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
from huggingface_hub import constants, snapshot_download
from huggingface_hub import errors as hub_errors

from berth.errors import BerthError, first_line
from berth.exporter.sources import layout
from berth.exporter.sources.adapter_config import WEIGHT_FILES, Adapter, read_adapter
from berth.exporter.sources.colbert_config import is_colbert
from berth.exporter.sources.cross_encoder import read_cross_encoder
from berth.exporter.sources.gliner import (
    GLINER_CONFIG,
    check_backbone,
    is_gliner,
    read_gliner_config,
)
from berth.exporter.sources.router import routed_modules
from berth.exporter.sources.sentence_config import (
    has_stack,
    is_cross_encoder,
    is_splade,
    listed_modules,
)
from berth.exporter.sources.splade import read_splade, splade_settings
from berth.exporter.sources.stack import Stack
from berth.exporter.sources.weights import stored_in
from berth.repository.manifest import Source, sha256

# The config and tokenizer files. Weights are fetched later, and code never is.
_TEXT_FILES = [layout.CONFIG, GLINER_CONFIG, *layout.TOKENIZER_FILES]
# These are fetched only to detect a head that Berth cannot serve.
_OTHER_HEADS = [*layout.SETFIT, *layout.MODEL2VEC_HEADS]
_SMALL_FILES = [*_TEXT_FILES, *layout.MODULE_FILES, layout.ADAPTER, *_OTHER_HEADS]
# The files of a module that is in a Router, or of an encoder in a folder of its own.
_INNER_FILES = [*_TEXT_FILES, "sentence_*_config.json"]
SAFETENSORS = ["model*.safetensors", "model.safetensors.index.json"]
PICKLES = ["pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json"]
_OTHER_FOLDERS = ["[!0-9]*/*", "*/*/*", "0_*/*.safetensors"]
_COMMIT = re.compile(r"[0-9a-f]{40}")


def pinned_commit(source: str) -> str | None:
    """The commit in `ID@COMMIT`, which identifies a checkpoint without asking the hub."""
    revision = source.partition("@")[2]
    return revision if _COMMIT.fullmatch(revision) and not Path(source).is_dir() else None


class Located(NamedTuple):
    path: Path
    """A checkpoint's folder, or an ONNX file."""
    tokenizer: Path | None
    """The tokenizer's file or folder, or None to use the checkpoint's own."""
    source: Source
    base: Path | None = None
    """The checkpoint that `path`'s adapter applies to, or that a GLiNER model was built on."""
    stack: Stack | None = None
    """The modules to serve, if sentence-transformers' files list them."""


def locate_checkpoint(
    source: str, tokenizer: str | None, route: str | None = None, *, has_task: bool = True
) -> Located:
    """Finds a checkpoint and its tokenizer, and downloads them if necessary.

    `has_task` is whether the user gave --task. If not, a hub model must state its task before its
    weights are downloaded.
    """
    locate_own = partial(_locate, source, as_base=False, route=route, has_task=has_task)
    if not tokenizer:
        return locate_own(own_tokenizer=True)
    text, files, beside = _locate_tokenizer(tokenizer)
    found = locate_own(own_tokenizer=False)
    revision = digest([found.source.revision, *map(sha256, files), beside])
    return found._replace(tokenizer=text, source=Source(id=found.source.id, revision=revision))


def locate(source: str, *, as_base: bool = False) -> tuple[Path, Source]:
    """The folder that holds the checkpoint, downloaded if need be, and what identifies it."""
    found = _locate(source, own_tokenizer=True, as_base=as_base)
    return found.path, found.source


def _locate(
    source: str,
    *,
    own_tokenizer: bool,
    as_base: bool,
    route: str | None = None,
    has_task: bool = True,
) -> Located:
    folder, hub_id = _find(source, "folder")
    if is_gliner(folder):
        if as_base:
            raise BerthError(f"{source} is a GLiNER model. Fine-tune it with the gliner package.")
        return _locate_gliner(source, folder, hub_id, own_tokenizer=own_tokenizer)
    if hub_id and (inner := _inner_paths(folder)):
        _download_inner(hub_id, folder, inner, _INNER_FILES)
    if adapter := None if as_base else read_adapter(folder):
        layout.check_served_whole(folder, route)
        base, revision = _locate_base(folder, hub_id, adapter, own_tokenizer=own_tokenizer)
        return Located(folder, None, Source(id=hub_id or source, revision=revision), base)
    stack = layout.check_settings(folder, as_base=as_base, route=route)
    if not as_base:
        _check_own_settings(folder)
    encoder = stack.encoder_folder if stack else folder
    if own_tokenizer:
        layout.check_has_tokenizer(encoder)
    if hub_id and not (has_task or stack):
        layout.check_says_its_task(folder)
    commit = _fetch_weights(folder, hub_id)
    if hub_id and stack:
        _fetch_inner_weights(hub_id, stack)
    layout.check_has_weights(encoder, hub_id)
    revision = commit or _fingerprint(folder, weights=True)
    return Located(folder, None, Source(id=hub_id or source, revision=revision), stack=stack)


def _check_own_settings(folder: Path) -> None:
    """Refuses a SPLADE model or a cross-encoder whose settings Berth does not support."""
    if is_splade(folder):
        read_splade(folder)
        splade_settings(folder)
    elif is_cross_encoder(folder):
        read_cross_encoder(folder, layout.read_config(folder))


def _inner_paths(folder: Path) -> list[str]:
    """The folders of the modules that the usual patterns do not reach."""
    static = (module for module in listed_modules(folder) if module.kind == "StaticEmbedding")
    paths = (module.path for module in (*static, *routed_modules(folder)))
    return sorted({path for path in paths if re.match(r"\w", path) and ".." not in path})


def _fetch_inner_weights(hub_id: str, stack: Stack) -> None:
    """Downloads the weights of nested modules, for the exported routes only."""
    used = {module.path for modules in ([stack.encoder], *stack.steps) for module in modules}
    paths = [path for path in _inner_paths(stack.folder) if path in used]
    for patterns in (SAFETENSORS, PICKLES):
        if paths := [path for path in paths if not layout.has_weights(stack.folder / path)]:
            _download_inner(hub_id, stack.folder, paths, patterns)


def _download_inner(hub_id: str, folder: Path, paths: list[str], patterns: list[str]) -> None:
    wanted = [f"{path}/{pattern}" for path in paths for pattern in patterns]
    download(hub_id, folder.name, wanted, ignored=[])


def _locate_gliner(
    source: str, folder: Path, hub_id: str | None, *, own_tokenizer: bool
) -> Located:
    """Finds a GLiNER model, and its base encoder if the config or tokenizer is only there."""
    config, base, revisions = read_gliner_config(folder), folder, []
    if not config.encoder_config or (own_tokenizer and not layout.has_tokenizer(folder)):
        try:
            base, base_id = _find(config.model_name, "folder")
        except BerthError as error:
            raise BerthError(f"the model_name in {GLINER_CONFIG}: {error}") from error
        check_backbone(layout.read_config(base)["model_type"])
        revisions.append(base.name if base_id else _fingerprint(base, weights=False))
    commit = _fetch_weights(folder, hub_id)
    layout.check_has_weights(folder, hub_id)
    revision = commit or digest([_fingerprint(folder, weights=True), *revisions])
    return Located(folder, None, Source(id=hub_id or source, revision=revision), base)


def _fetch_weights(folder: Path, hub_id: str | None) -> str | None:
    """Downloads a hub model's weights, and returns its commit. Returns None for a local folder."""
    if hub_id:
        download(hub_id, folder.name, SAFETENSORS)
        if pickles := _pickles(folder, weights=True):
            download(hub_id, folder.name, pickles)
    return hub_id and folder.name


def _locate_base(
    folder: Path, hub_id: str | None, adapter: Adapter, *, own_tokenizer: bool
) -> tuple[Path, str]:
    """The adapter's base, and the revision of the two together."""
    if hub_id:
        download(hub_id, folder.name, list(WEIGHT_FILES))
    own = _fetch_weights(folder, hub_id) or _fingerprint(folder, weights=True)
    if not (name := adapter.base_model_name_or_path):
        raise BerthError(f"{layout.ADAPTER} has no base_model_name_or_path. Set it.")
    if layout.has_weights(folder):
        if Path(name).expanduser().resolve() == folder.resolve():
            return folder, own
        raise BerthError(
            f"{hub_id or folder} holds an adapter and full weights, which may already include it. "
            f"If they do, remove {layout.ADAPTER}. If they are its base, set "
            "base_model_name_or_path in that file to this folder."
        )
    try:
        source = f"{name}@{adapter.revision}" if adapter.revision else name
        needs_tokenizer = own_tokenizer and not layout.has_tokenizer(folder)
        base = _locate(source, own_tokenizer=needs_tokenizer, as_base=True)
    except BerthError as error:
        raise BerthError(f"the adapter's base_model_name_or_path: {error}") from error
    return base.path, digest([own, base.source.revision])


def _find(source: str, wanted: str) -> tuple[Path, str | None]:
    """Returns the source's folder, and its hub id if it has one. Downloads only the small files."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder, None
    if folder.exists():
        raise BerthError(f"{source} is a file. Give the folder that holds config.json.")
    if source.startswith((".", "/", "~")):
        raise BerthError(f"there is no {wanted} {source}.")
    hub_id, _, revision = source.partition("@")
    return download(hub_id, revision or None, _SMALL_FILES), hub_id


def locate_onnx(source: str, tokenizer: str | None) -> Located:
    from berth.exporter.converters.onnx_import.files import (
        weight_files,  # Only this source needs onnx so early.
    )

    path = Path(source).expanduser()
    if not path.is_file():
        raise BerthError(f"there is no file {source}.")
    config = layout.holder_of(layout.CONFIG, path.parent).glob(layout.CONFIG)
    graph_files = [path, *weight_files(path), *config]
    text, files, beside = _locate_tokenizer(tokenizer or str(path.parent))
    parts = [*map(sha256, graph_files + files), beside]
    folder = text if text.is_dir() else text.parent
    if (above := layout.holder_of(layout.MODULES, folder)) != folder:
        parts.append(_fingerprint(above, weights=False))
    return Located(path, text, Source(id=source, revision=digest(parts)))


def _locate_tokenizer(source: str) -> tuple[Path, list[Path], str]:
    """Returns the tokenizer's path, any files to hash separately, and its folder's revision."""
    path = Path(source).expanduser()
    if path.is_file():
        return path, [path], _fingerprint(path.parent, weights=False)
    if path.suffix in (".txt", ".json") and not path.is_dir():
        raise BerthError(f"there is no file {source}.")
    folder, hub_id = _find(source, "file or folder")
    if not hub_id:
        return folder, [], _fingerprint(folder, weights=False)
    if pickles := _pickles(folder, weights=False):
        download(hub_id, folder.name, pickles)
    return folder, [], folder.name


def _pickles(folder: Path, weights: bool) -> list[str]:
    """The patterns of the pickled weights to use, in the folders that have no safetensors."""
    dense = {one.path for one in listed_modules(folder) if one.kind in ("Dense", "LayerNorm")}
    layers = (place for place in folder.glob("[0-9]_*") if place.name in dense)
    return [
        (place.relative_to(folder) / pattern).as_posix()
        for place in ([folder, *layers] if weights else layers)
        if not any((place / f"model.safetensors{end}").exists() for end in ("", ".index.json"))
        for pattern in PICKLES
    ]


def _fingerprint(folder: Path, *, weights: bool) -> str:
    """A digest of every file that shapes an export of `folder`."""
    patterns = _TEXT_FILES + _pickles(folder, weights)
    if weights:
        patterns += [*SAFETENSORS, layout.ADAPTER, *WEIGHT_FILES]
        shards = stored_in(folder / layout.SAFETENSORS) or stored_in(folder / layout.PICKLE)
        patterns += [glob.escape(shard.name) for shard in shards]
    # Other kinds of model do not read the module files.
    if any(uses(folder) for uses in (has_stack, is_cross_encoder, is_splade, is_colbert)):
        patterns += layout.MODULE_FILES
    inner = [*_INNER_FILES, *SAFETENSORS, *PICKLES]
    patterns += [f"{path}/{pattern}" for path in _inner_paths(folder) for pattern in inner]
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    return digest(
        f"{path.relative_to(folder).as_posix()} {sha256(path)}" for path in paths if path.is_file()
    )


def digest(lines: Iterable[str]) -> str:
    content = "".join(f"{line}\n" for line in lines)
    return f"sha256:{hashlib.sha256(content.encode()).hexdigest()}"


def download(
    hub_id: str,
    revision: str | None,
    patterns: list[str],
    ignored: list[str] = _OTHER_FOLDERS,
    **options: Any,
) -> Path:
    """Downloads the files that match `patterns`, and returns the folder of their commit.

    `options` are those of `snapshot_download`.
    """
    try:
        return Path(
            snapshot_download(
                hub_id,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=ignored,
                **options,
            )
        )
    except hub_errors.HFValidationError as error:
        raise BerthError(
            f"{hub_id} is neither a folder nor a hub id such as OWNER/NAME."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise BerthError(f"{hub_id} has no revision {revision} on the hub.") from error
    except hub_errors.GatedRepoError as error:
        raise BerthError(
            f"{hub_id} is gated. Accept its terms at {constants.ENDPOINT}/{hub_id}, "
            "and set HF_TOKEN to a token of the same account."
        ) from error
    except hub_errors.RepositoryNotFoundError as error:
        raise BerthError(
            f"{hub_id} is not a folder, and the hub has no accessible model with that id. "
            "Check the spelling; for a private model, set HF_TOKEN."
        ) from error
    except (hub_errors.LocalEntryNotFoundError, httpx2.HTTPError) as error:
        raise BerthError(
            f"{hub_id} is not a folder, and cannot be downloaded from the hub: "
            f"{first_line(error.__cause__ or error)}"
        ) from error
