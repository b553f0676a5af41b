"""Reads a checkpoint's config and tokenizer, and refuses whatever the graph would get wrong."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from berth.errors import BerthError
from berth.exporter.families import FAMILIES, Family
from berth.exporter.onnx.blocks import ACTIVATIONS
from berth.exporter.sources.extras import require_torch
from berth.exporter.sources.layout import CONFIG, read_config
from berth.exporter.sources.sentence_modules import SentenceModules, read_modules
from berth.exporter.sources.tokenizer.given import open_tokenizer
from berth.exporter.sources.tokenizer.reading import read_tokenizer
from berth.exporter.sources.tokenizer.releases import gives_segments
from berth.exporter.sources.tokenizer.saved import SavedTokenizer
from berth.exporter.sources.weights import Weights
from berth.tasks import TASKS

logger = logging.getLogger(__name__)

# Config values that change what an encoder computes, with the one value that the graph implements.
_PLAIN_ENCODER = {
    "is_decoder": False,
    "is_causal": False,
    "add_cross_attention": False,
}
_USUAL_POSITIONS = 512
# An embedding table is often rounded up to a multiple of this.
_MOST_SPARE_TOKENS = 128


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Any
    weights: Weights
    tokenizer: SavedTokenizer
    needs_torch: str | None
    """Why Berth's own builder cannot write the graph, if it cannot."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.config.model_type]

    @cached_property
    def sentence_modules(self) -> SentenceModules:
        return read_modules(self.folder, self.config.hidden_size)

    @cached_property
    def max_length(self) -> int:
        if self.config.model_type in FAMILIES:
            unused = self.config.pad_token_id + 1 if self.family.positions_follow_padding else 0
        else:
            from berth.exporter.sources.torch_models import unused_positions

            unused = unused_positions(self.config)
        # With only relative positions, a config has no limit, or -1.
        positions = max(getattr(self.config, "max_position_embeddings", None) or 0, 0)
        stated = self.tokenizer.max_length or _USUAL_POSITIONS
        return int(positions - unused if positions else stated)

    def takes_segments(self, task: str) -> bool:
        """Whether segment ids reached the model when it was trained."""
        family = FAMILIES.get(self.config.model_type)
        if (family and not family.has_segments) or getattr(self.config, "type_vocab_size", 2) < 2:
            return False
        return gives_segments(self.tokenizer, self.config, pairs=len(TASKS[task].fields) > 1)


def open_checkpoint(
    folder: Path, tokenizer: Path | None = None, casing: str | None = None
) -> Checkpoint:
    """`tokenizer` stands in for the folder's own."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    config = _read_config(folder)
    if needs_torch := _beyond_the_builder(config):
        require_torch(needs_torch)
    family = FAMILIES.get(config.model_type)
    weights = Weights(folder, family.prefix if family else "")
    if family:
        weights.check_not_nested("embeddings.word_embeddings.weight")
    saved = (
        open_tokenizer(tokenizer, casing, config) if tokenizer else read_tokenizer(folder, config)
    )
    if saved.size > config.vocab_size:
        raise BerthError(
            f"the tokenizer has {saved.size} tokens, but the model embeds only "
            f"{config.vocab_size}. Give the one that it was trained with as --tokenizer."
        )
    if tokenizer and saved.size + _MOST_SPARE_TOKENS < config.vocab_size:
        logger.warning(
            "The tokenizer has %d tokens, and the model embeds %d. Is it the model's own?",
            *(saved.size, config.vocab_size),
        )
    return Checkpoint(folder, config, weights, saved, needs_torch)


def _read_config(folder: Path) -> Any:
    path, values = folder / CONFIG, read_config(folder)
    if (model_type := str(values["model_type"])) not in transformers.CONFIG_MAPPING:
        raise BerthError(
            f"config.json has model_type {model_type!r}, which transformers does not know. "
            "If another tool can write the model as ONNX, export that file."
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    try:
        config = config_class.from_dict(values)
    except Exception as error:
        raise BerthError(f"{path} is not valid: {' '.join(str(error).split())}") from error
    if not all(
        isinstance(getattr(config, key, None), int) for key in ("vocab_size", "hidden_size")
    ):
        raise BerthError(f"a {model_type} model is not a text encoder.")
    positions = values.get("position_embedding_type")
    if model_type in FAMILIES and positions not in (None, "absolute"):
        raise BerthError(
            f"config.json sets position_embedding_type to {positions!r}, which transformers now "
            "ignores. Write the model as ONNX with transformers 4, and export that file."
        )
    return config


def _beyond_the_builder(config: Any) -> str | None:
    if (family := FAMILIES.get(config.model_type)) is None:
        return f"the architecture is {config.model_type}"
    for key, plain in _PLAIN_ENCODER.items():
        if (value := getattr(config, key, None)) not in (None, plain):
            return f"config.json sets {key} to {value!r}"
    if (activation := getattr(config, family.config_activation)) not in ACTIVATIONS:
        return f"the model's activation is {activation!r}"
    return None
