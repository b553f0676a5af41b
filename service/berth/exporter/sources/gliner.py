"""A GLiNER folder's settings. Variants other than the span model are refused here, by name."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from berth.errors import BerthError, clip
from berth.exporter.sources.json_files import read_json
from berth.model.families import FAMILIES

GLINER_CONFIG = "gliner_config.json"

# Settings that select an unsupported variant, each with the variant's name for the error.
_VARIANTS = {
    "labels_encoder": "a bi-encoder",
    "labels_decoder": "a model with a decoder of labels",
    "decoder_config": "a streaming model",
    "relations_layer": "a relation extractor",
    "post_fusion_schema": "a poly-encoder",
    "fuse_layers": "a model that fuses its layers",
    "precomputed_prompts_mode": "a model with precomputed labels",
}
_SUPPORTED = {
    "span_mode": ("markerV0", "marker"),
    "subtoken_pooling": ("first",),
    "words_splitter_type": ("whitespace",),
}


class GlinerConfig(BaseModel, extra="allow"):
    """gliner_config.json. The defaults are the gliner package's."""

    model_name: str = "microsoft/deberta-v3-small"
    """The base encoder. Early GLiNER models have no encoder config or tokenizer of their own."""
    encoder_config: dict[str, Any] | None = None
    hidden_size: PositiveInt = 512
    max_width: PositiveInt = 12
    max_len: PositiveInt = 384
    span_mode: str = "markerV0"
    subtoken_pooling: str = "first"
    words_splitter_type: str = "whitespace"
    num_rnn_layers: NonNegativeInt = 1
    embed_ent_token: bool = True
    ent_token: str = "<<ENT>>"
    sep_token: str = "<<SEP>>"
    class_token_index: int = -1
    vocab_size: int = -1


def is_gliner(folder: Path) -> bool:
    return (folder / GLINER_CONFIG).exists()


def read_gliner_config(folder: Path) -> GlinerConfig:
    config = read_json(GlinerConfig, folder / GLINER_CONFIG)
    extra = config.model_extra or {}
    for key, variant in _VARIANTS.items():
        if extra.get(key):
            raise _unsupported(f"{variant} ({key} is set)")
    if config.span_mode.replace("-", "_") == "token_level":
        raise _unsupported("a token-level model (span_mode is token_level)")
    if (extra.get("span_encoder_config") or {}).get("model_type", "identity") != "identity":
        raise _unsupported("a model with a span encoder (span_encoder_config is set)")
    for key, supported in _SUPPORTED.items():
        if (value := getattr(config, key)) not in supported:
            raise _unsupported(f"a model whose {key} is {clip(value)!r}")
    if config.encoder_config:
        check_backbone(config.encoder_config.setdefault("model_type", "deberta-v2"))
    return config


def check_backbone(model_type: object) -> None:
    """Refuses a backbone that is not a known encoder family.

    The gliner package makes a decoder bidirectional with third-party code, which Berth lacks.
    """
    family = FAMILIES.get(str(model_type))
    if not family or "is_causal" not in family.unsupported_keys:
        raise _unsupported(f"a model built on {clip(str(model_type))}")


def _unsupported(what: str) -> BerthError:
    return BerthError(
        f"this GLiNER is {what}, which Berth cannot serve. "
        "Berth serves GLiNER's span models that read the labels and the text in one encoder."
    )
