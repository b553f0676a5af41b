"""TEI's choice of a checkpoint's task, pooling, layers and length.

TEI reads sentence-transformers' files in its own way. It takes one pooling mode and the Dense
modules, and skips Normalize, `do_lower_case`, `include_prompt`, `truncate_dim` and chat templates.
"""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from berth.errors import BerthError
from berth.exporter.sources import layout
from berth.exporter.sources.colbert_config import is_colbert
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.module_configs import PoolingConfig
from berth.exporter.sources.sentence_config import (
    encoder_config_path,
    listed_modules,
    model_config,
)
from berth.tasks.classification import Classification
from berth.tasks.embedding import Embedding
from berth.tasks.regression import Regression
from berth.tasks.sparse import SparseEmbedding

logger = logging.getLogger(__name__)

TeiPooling = Literal["cls", "mean", "splade", "last-token"]

_MODES = {"cls": "cls", "mean": "mean", "last-token": "lasttoken"}
_KNOWN_MODULES = {"Transformer", "Pooling", "Dense", "Normalize"}
_USE_SERVE = "To serve it as its own library does: berth serve MODEL"


class _Length(BaseModel):
    max_seq_length: int | None = None


@dataclass(frozen=True)
class Reading:
    task: str
    max_length: int | None
    """sentence-transformers' `max_seq_length`. Without it, TEI reads all of the positions."""
    prompts: dict[str, str] = field(default_factory=dict)
    pooling: str = ""
    """In sentence-transformers' spelling. Empty unless the model is a dense embedder."""
    dense_paths: list[str] = field(default_factory=list)


def read_as_tei(folder: Path, pooling: TeiPooling | None, dense_path: str | None) -> Reading:
    config = layout.read_config(folder)
    length = read_json(_Length, encoder_config_path(folder), absent="{}").max_seq_length
    classes = [str(name) for name in config.get("architectures") or ()]
    if not config.get("id2label"):  # GTE's embedders name this class, and have no labels.
        classes = [name for name in classes if name != "NewForTokenClassification"]
    if classifier := next((name for name in classes if name.endswith("Classification")), None):
        if not classifier.endswith("SequenceClassification"):
            raise BerthError(f"TEI's API has no route for a {classifier}. {_USE_SERVE}")
        if pooling or dense_path:
            logger.warning("--pooling and --dense-path have no effect on a classifier.")
        is_reranker = len(config.get("id2label") or ()) == 1
        return Reading(Regression.name if is_reranker else Classification.name, length)
    if is_colbert(folder):
        raise BerthError(f"TEI would leave out this ColBERT model's projection. {_USE_SERVE}")
    prompts = {name: text or "" for name, text in model_config(folder).prompts.items()}
    if pooling == "splade":
        if not any(name.endswith("MaskedLM") for name in classes):
            raise BerthError("--pooling splade needs a masked language model (ForMaskedLM).")
        return Reading(SparseEmbedding.name, length, prompts)
    _check_nothing_is_skipped(folder)
    mode = _MODES[pooling] if pooling else _saved_pooling(folder, config)
    return Reading(Embedding.name, length, prompts, mode, _dense_paths(folder, dense_path))


def _check_nothing_is_skipped(folder: Path) -> None:
    """TEI would leave out a trained part, and give vectors that mean nothing."""
    if others := sorted({module.kind for module in listed_modules(folder)} - _KNOWN_MODULES):
        fix = "Give --pooling splade." if "SpladePooling" in others else _USE_SERVE
        raise BerthError(f"TEI would leave out the model's {', '.join(others)}. {fix}")


def _saved_pooling(folder: Path, config: dict[str, Any]) -> str:
    if not (path := folder / "1_Pooling" / layout.CONFIG).exists():
        if "bert" not in str(config["model_type"]).lower():
            raise BerthError("the model has no 1_Pooling/config.json. Give --pooling.")
        logger.warning("The model has no 1_Pooling/config.json, so pooling is cls, as in TEI.")
        return "cls"
    saved = read_json(PoolingConfig, path).modes
    if mode := next((mode for mode in _MODES.values() if mode in saved), None):
        return mode
    raise BerthError(f"TEI has no {' or '.join(saved)} pooling. Give --pooling. {_USE_SERVE}")


def _dense_paths(folder: Path, given: str | None) -> list[str]:
    paths = [module.path for module in listed_modules(folder) if module.kind == "Dense"]
    if given and len(paths) == 1:
        paths = [given]
    elif given:
        logger.warning(
            "--dense-path has no effect, as in TEI: it replaces a model's only Dense module, and "
            "this model has %d.",
            len(paths),
        )
    for path in paths:
        if not (folder / path / layout.CONFIG).exists():
            raise BerthError(f"the model has no Dense module in {path}.")
    if paths:
        logger.warning(
            "Berth applies the model's Dense modules. TEI's CPU image skips them if it runs an "
            "ONNX file that lacks them. Compare a vector from each before you share an index."
        )
    return paths
