"""A ColBERT model's settings, from Stanford's layout, PyLate's or sentence-transformers'.

All three are read as sentence-transformers' MultiVectorEncoder reads them, and from small files.
"""

import string
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from berth.errors import BerthError
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.module_configs import TOKENS, check_steps
from berth.exporter.sources.sentence_config import (
    MODEL_CONFIG,
    EncoderConfig,
    Exact,
    ListedModule,
    encoder_config_path,
    listed_modules,
    lists_multi_vector,
)

STANFORD_METADATA = "artifact.metadata"

_USUAL_QUERY_LENGTH = 32


class QueryExpansion(Exact):
    strategy: Literal["fixed", "min"] = "fixed"
    """`fixed` also truncates a query at `length`."""
    length: PositiveInt
    attend: bool = False
    token: str | None = None


@dataclass(frozen=True)
class ColbertConfig:
    prompts: dict[str, str]
    """For `query` and `document`. Each starts with that side's marker."""
    query_length: int | None
    document_length: int | None
    expansion: QueryExpansion | None
    skipped: dict[str, list[str]]
    """For `query` and `document`, the tokens that give no vector."""
    markers: list[str] = field(default_factory=list)
    """Prefixes that must be read as one token, which the saved tokenizer may not do."""
    max_length: int | None = None
    lowercase: bool = False
    similarity: str = "maxsim"
    truncate_dim: int | None = None
    ends_normalized: bool = True
    """Whether the library normalizes the vectors, whatever modules.json lists."""


class _Stanford(BaseModel):
    """The settings in artifact.metadata that affect vectors. The file has many others."""

    query_token_id: str | None = None
    doc_token_id: str | None = None
    query_maxlen: PositiveInt | None = None
    doc_maxlen: PositiveInt | None = None
    attend_to_mask_tokens: bool | None = None
    mask_punctuation: bool | None = True


class _Encoder(EncoderConfig):
    query_length: PositiveInt | None = None
    document_length: PositiveInt | None = None
    query_expansion: QueryExpansion | None = None


class _Model(BaseModel):
    model_type: str = "ColBERT"
    prompts: dict[str, str | None] | None = None
    similarity_fn_name: str | None = None
    truncate_dim: PositiveInt | None = None
    # The rest are PyLate's.
    query_prefix: str | None = None
    document_prefix: str | None = None
    query_length: PositiveInt | None = None
    document_length: PositiveInt | None = None
    do_query_expansion: bool | None = None
    attend_to_expansion_tokens: bool | None = None
    attend_to_mask_tokens: bool | None = None
    skiplist_words: list[str] | None = None


class _Mask(Exact):
    skiplist_words: tuple[str, ...] = ()
    skiplist_tasks: tuple[str, ...] = ("document",)
    keep_only_token_ids: None = None


def is_stanford(folder: Path) -> bool:
    """Whether the projection lies among the encoder's weights, as Stanford's library saves it."""
    if listed_modules(folder):
        return False
    try:
        config = read_json(dict[str, Any], folder / "config.json", absent="{}")
    except BerthError:  # Reported later, when the checkpoint's config is read.
        return False
    return "HF_ColBERT" in (config.get("architectures") or ())


def is_colbert(folder: Path) -> bool:
    return lists_multi_vector(folder) or is_stanford(folder)


def projection_modules(folder: Path) -> list[ListedModule]:
    return [module for module in listed_modules(folder)[1:] if module.kind != "MultiVectorMask"]


def read_colbert_config(folder: Path) -> ColbertConfig:
    if is_stanford(folder):
        return _stanford(read_json(_Stanford, folder / STANFORD_METADATA, absent="{}"))
    encoder = read_json(_Encoder, encoder_config_path(folder), absent="{}")
    if encoder.transformer_task not in (None, "feature-extraction"):
        raise BerthError(f"Berth cannot project a transformer_task of {encoder.transformer_task}.")
    if encoder.chat(is_pair=False):
        raise BerthError("Berth cannot serve a multi-vector encoder that has a chat template.")
    check_steps(folder, projection_modules(folder), TOKENS)
    model = read_json(_Model, folder / MODEL_CONFIG, absent="{}")
    is_pylate = model.model_type != "MultiVectorEncoder"
    prefixes = {"query": model.query_prefix or "", "document": model.document_prefix or ""}
    saved = model.prompts or {}
    expansion = encoder.query_expansion
    if is_pylate and model.do_query_expansion is not False:
        attend = bool(model.attend_to_expansion_tokens or model.attend_to_mask_tokens)
        length = model.query_length or _USUAL_QUERY_LENGTH
        expansion = expansion or QueryExpansion(length=length, attend=attend)
    return ColbertConfig(
        prompts={k: own + (saved.get(k) or "").removeprefix(own) for k, own in prefixes.items()},
        query_length=encoder.query_length or model.query_length,
        document_length=encoder.document_length or model.document_length,
        expansion=expansion,
        skipped=_pylate_skipped(model) if is_pylate else _masked(folder, expansion),
        markers=[prefix for prefix in prefixes.values() if prefix.strip()],
        max_length=encoder.max_seq_length,
        lowercase=encoder.do_lower_case,
        similarity="meanmaxsim" if model.similarity_fn_name == "meanmaxsim" else "maxsim",
        truncate_dim=model.truncate_dim,
        ends_normalized=is_pylate,
    )


def _stanford(saved: _Stanford) -> ColbertConfig:
    query, document = saved.query_token_id or "[unused0]", saved.doc_token_id or "[unused1]"
    length = saved.query_maxlen or _USUAL_QUERY_LENGTH
    return ColbertConfig(
        prompts={"query": f"{query} ", "document": f"{document} "},
        query_length=length,
        document_length=saved.doc_maxlen,
        expansion=QueryExpansion(length=length, attend=bool(saved.attend_to_mask_tokens)),
        skipped={"document": list(string.punctuation) if saved.mask_punctuation else []},
        markers=[f"{query} ", f"{document} "],
    )


def _pylate_skipped(model: _Model) -> dict[str, list[str]]:
    words = model.skiplist_words
    return {"document": list(string.punctuation) if words is None else words}


def _masked(folder: Path, expansion: QueryExpansion | None) -> dict[str, list[str]]:
    paths = [module.path for module in listed_modules(folder) if module.kind == "MultiVectorMask"]
    if expansion and not (paths or expansion.attend):
        raise BerthError(
            "the model has query_expansion, and no MultiVectorMask that would score it. "
            "Add that module, and save the model again."
        )
    skipped: dict[str, list[str]] = {}
    for mask in (read_json(_Mask, folder / path / "config.json", absent="{}") for path in paths):
        for side in mask.skiplist_tasks:
            skipped.setdefault(side, []).extend(mask.skiplist_words)
    return skipped
