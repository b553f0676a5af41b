"""Loads transformers' own model for a task, with none of the checkpoint's code."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from berth.errors import BerthError, first_line
from berth.exporter.sources.weights import (
    LOSSES,
    WRAPPERS,
    MissingWeightError,
    ignored_weights,
    missing_head,
    saved_class,
    wrong_shape,
)
from berth.tasks import TASKS, heads

# A config may name an attention kernel to fetch from the hub.
_SAFE = {"attn_implementation": "eager", "trust_remote_code": False}
# transformers renames the original's weights, but leaves this prefix, and so misses them all.
_OLD_PREFIXES = {"nomic_bert": {r"^bert\.": "nomic_bert."}}
_BUFFERS = ("position_ids", "token_type_ids")
_PRETRAINING_HEADS = re.compile(
    r"(^|\.)(pooler|cls|lm_head|\w*predictions|sop_classifier|decoder|lm_loss)(\.|$)"
)

_Report = Mapping[str, Collection[Any]]


def load_model(folder: Path, config: Any, task: str, *, strict: bool) -> Any:
    """Loads the model for `task`. `strict` refuses missing weights, which would be left random."""
    model, report = _load(folder, config, task)
    if strict:
        _check_encoder(model, report)
        has_head = TASKS[task].head is not heads.POOLING  # An embedding reads only the encoder.
        if report["missing_keys"] and has_head:
            prefix = f"{model.base_model_prefix}."
            missing = (name.removeprefix(prefix) for name in report["missing_keys"])
            raise missing_head(model.config, task, missing)
        for name, stored, wanted in sorted(report["mismatched_keys"]):
            raise wrong_shape(name, stored, wanted)
        # Extra weights, such as a CRF or ColBERT's projection, would be silently ignored. Only an
        # embedding may ignore a head, and only if the saved class names a task.
        extra = [name for name in _unexpected(report) if not _PRETRAINING_HEADS.search(name)]
        if extra and (has_head or "For" not in saved_class(config)):
            raise ignored_weights(extra)
    return model


def load_for_training(folder: Path, config: Any, task: str) -> tuple[Any, bool]:
    """Returns the model, and whether any of its head's weights are newly initialized."""
    model, report = _load(folder, config, task)
    _check_encoder(model, report)
    return model, bool(report["missing_keys"] or report["mismatched_keys"])


def load_language_model(folder: Path, config: Any) -> Any:
    return _load(folder, config, "next-token logits", "AutoModelForCausalLM")[0]


def _load(folder: Path, config: Any, task: str, auto_class: str = "") -> tuple[Any, _Report]:
    loader = getattr(transformers, auto_class or TASKS[task].head.auto_class)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        model, report = loader.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            weights_only=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            key_mapping={WRAPPERS: ""} | _OLD_PREFIXES.get(config.model_type, {}),
            **_SAFE,
        )
    except Exception as error:
        raise BerthError(
            f"transformers cannot load this {config.model_type} checkpoint for {task}: "
            f"{first_line(error)}"
        ) from error
    return model, report


def encoder_with(config: Any, weights: Mapping[str, torch.Tensor]) -> Any:
    """transformers' encoder for this config, with those of `weights` that are its own."""
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    kind = type(empty_encoder(config))
    return kind.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, **_SAFE
    )


def empty_encoder(config: Any) -> Any:
    """transformers' modules for this config, with no memory for their weights."""
    try:
        with torch.device("meta"):
            return transformers.AutoModel.from_config(config, **_SAFE)  # type: ignore[no-untyped-call]
    except Exception as error:
        raise BerthError(
            f"transformers cannot load this {config.model_type} checkpoint: {first_line(error)}"
        ) from error


def unused_positions(config: Any) -> int:
    """The number of reserved positions. As in RoBERTa, positions may start at the pad id plus 1."""
    embeddings = getattr(empty_encoder(config), "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def _check_encoder(model: Any, report: _Report) -> None:
    encoder = {name for name, _ in model.base_model.named_children() if "pooler" not in name}

    def in_encoder(name: str) -> bool:
        return name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0] in encoder

    for name in sorted(report["missing_keys"]):
        if in_encoder(name):
            raise MissingWeightError(name)
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        if in_encoder(name):
            raise wrong_shape(name, stored, wanted)
    if ignored := list(filter(in_encoder, _unexpected(report))):
        raise ignored_weights(ignored)


def _unexpected(report: _Report) -> list[str]:
    names = report["unexpected_keys"]
    return sorted(
        name for name in names if not (name.endswith(_BUFFERS) or name.startswith(LOSSES))
    )
