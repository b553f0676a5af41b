"""Exports TEI's reading of a checkpoint.

The reading is written as a sentence-transformers folder that links to the checkpoint's weights.
The usual export then builds that folder and runs all of its checks.
"""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from pydantic import BaseModel

from berth.disks import writing_to_tmpdir
from berth.errors import BerthError
from berth.exporter.defaults import Changes
from berth.exporter.options import ExportOptions
from berth.exporter.sources import layout
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.locating import Located
from berth.exporter.sources.sentence_config import MODEL_CONFIG
from berth.exporter.sources.stack import read_stack
from berth.exporter.tei.files import ModelFiles
from berth.exporter.tei.reading import Reading, TeiPooling, read_as_tei
from berth.repository.layout import Reference, Repository
from berth.tasks.embedding import Embedding
from berth.tasks.multi_vector import MultiVectorEmbedding
from berth.tasks.sparse import SparseEmbedding

logger = logging.getLogger(__name__)


class TeiExport(BaseModel):
    """All that decides the exported files, apart from the checkpoint."""

    name: str
    unpooled_name: str
    """For a second copy of a dense embedder, which gives a vector for each token."""
    pooling: TeiPooling | None
    dense_path: str | None
    max_batch_tokens: int
    precision: Literal["fp32", "fp16", "bf16"]
    may_use_fp32: bool
    """Whether to fall back to fp32 if `precision` fails its checks."""
    may_shorten: bool
    """Whether `max_batch_tokens` may lower the model's length."""


def export_as_tei(repository: Repository, files: ModelFiles, wanted: TeiExport) -> None:
    """The model itself is published last, so a repository that has it is complete."""
    with writing_to_tmpdir(), TemporaryDirectory(prefix="berth-") as scratch:
        try:
            _export(repository, files, wanted, Path(scratch))
        except BerthError as error:  # The user knows the model's files, and not these links.
            message = re.sub(rf"{re.escape(scratch)}/\w+", lambda _: files.source.id, str(error))
            raise BerthError(message) from error


def _export(repository: Repository, files: ModelFiles, wanted: TeiExport, scratch: Path) -> None:
    whole = _folder(scratch / "checkpoint", files.paths, {})
    if not layout.has_weights(whole):
        raise BerthError(
            f"{files.source.id} has no {layout.SAFETENSORS} or {layout.PICKLE}. "
            "If it has only an ONNX file, use berth export and berth serve."
        )
    reading = read_as_tei(whole, wanted.pooling, wanted.dense_path)
    links = _encoder_files(files.paths) | _dense_files(files.paths, reading)
    padding = _padding_files(whole)
    folder = _folder(scratch / "model", links, _module_files(reading) | padding)
    layout.check_has_tokenizer(folder)
    layout.check_has_weights(folder)
    length = _max_length(folder, reading, wanted)

    def build(folder: Path, name: str, task: str, **more: Any) -> Reference:
        from berth.exporter.build import build_and_publish

        given = {"source": files.source.id, "name": name, "task": task, "max_length": length}
        # TEI normalizes unless a request says not to, so that step is not in the graph.
        defaults = {"normalize": True} if task == Embedding.name else {}
        return build_and_publish(
            repository,
            ExportOptions.model_validate(given | more),
            Changes(defaults, {}, flags_detectors=False),
            Located(folder, None, files.source, stack=read_stack(folder)),
        )

    if reading.task == Embedding.name and not repository.versions(wanted.unpooled_name):
        unpooled = _folder(scratch / "unpooled", links, _unpooled_files() | padding)
        try:  # A server loads a staged version only when a request asks for it.
            build(unpooled, wanted.unpooled_name, MultiVectorEmbedding.name, stage=True)
        except BerthError as error:
            logger.warning("/embed_all will be unavailable: %s", error)
    try:
        build(folder, wanted.name, reading.task, precision=wanted.precision)
    except BerthError as error:
        if not wanted.may_use_fp32:
            raise
        logger.warning("Using float32, since %s failed: %s", wanted.precision, error)
        build(folder, wanted.name, reading.task)


def _max_length(folder: Path, reading: Reading, wanted: TeiExport) -> int:
    from berth.exporter.sources.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(folder)
    length = min(reading.max_length or checkpoint.positions, checkpoint.max_length)
    if length <= (most := wanted.max_batch_tokens):
        return length
    if not wanted.may_shorten:
        raise BerthError(
            f"the model reads {length} tokens, which is over --max-batch-tokens {most}. "
            "Raise that, or set --auto-truncate true."
        )
    logger.warning("Inputs are truncated to %d of %d tokens (--max-batch-tokens).", most, length)
    return most


def _encoder_files(paths: Mapping[str, Path]) -> dict[str, Path]:
    """The config, weights and tokenizer. TEI reads tokenizer.json, and none of its settings."""
    skipped = [*layout.MODULE_FILES]
    if has_whole_tokenizer := layout.TOKENIZER in paths:
        skipped += layout.TOKENIZER_FILES
    return {
        name: path
        for name, path in paths.items()
        if (has_whole_tokenizer and name == layout.TOKENIZER)
        or not ("/" in name or any(map(Path(name).match, skipped)))
    }


def _padding_files(folder: Path) -> dict[str, object]:
    """Names a pad token where only the tokenizer's settings would, as in decoders.

    Padding is masked, so any special token will do. Naming one changes no text's tokens.
    """
    saved = read_json(dict[str, Any], folder / layout.TOKENIZER, absent="{}")
    special = {t["id"]: t for t in saved.get("added_tokens") or () if t.get("special")}
    if not special or any(token["content"] in ("[PAD]", "<pad>") for token in special.values()):
        return {}
    token = special.get(layout.read_config(folder).get("pad_token_id"), special[min(special)])
    return {"special_tokens_map.json": {"pad_token": token["content"]}}


def _dense_files(paths: Mapping[str, Path], reading: Reading) -> dict[str, Path]:
    return {
        f"{index}_Dense/{Path(name).name}": path
        for index, folder in enumerate(reading.dense_paths, 2)
        for name, path in paths.items()
        if Path(name).parent == Path(folder)
    }


def _module_files(reading: Reading) -> dict[str, object]:
    if reading.task == SparseEmbedding.name:
        return {
            layout.MODULES: _listing("MLMTransformer", "SpladePooling"),
            MODEL_CONFIG: {"model_type": "SparseEncoder", "prompts": reading.prompts},
            "1_SpladePooling/config.json": {},
        }
    if reading.task == Embedding.name:
        dense = ["Dense"] * len(reading.dense_paths)
        return {
            layout.MODULES: _listing("Transformer", "Pooling", *dense),
            MODEL_CONFIG: {"prompts": reading.prompts},
            "1_Pooling/config.json": {"pooling_mode": reading.pooling},
        }
    return {}


def _unpooled_files() -> dict[str, object]:
    """A multi-vector encoder with no projection gives the last layer's states."""
    model = {"model_type": "MultiVectorEncoder"}
    return {layout.MODULES: _listing("Transformer"), MODEL_CONFIG: model}


def _listing(*kinds: str) -> list[dict[str, str]]:
    return [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]


def _folder(folder: Path, links: Mapping[str, Path], contents: Mapping[str, object]) -> Path:
    """Makes a folder of links, and of JSON files."""
    for name in ("config.json", *links, *contents):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, target in links.items():
        (folder / name).symlink_to(target)
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content))
    return folder
