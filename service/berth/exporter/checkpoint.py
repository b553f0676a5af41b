"""Reads a checkpoint's config and tokenizer, and refuses whatever the graph would get wrong."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from berth.errors import BerthError, first_line
from berth.exporter.extras import require_torch
from berth.exporter.families import FAMILIES, Family
from berth.exporter.graph.blocks import ACTIVATIONS
from berth.exporter.saved_tokenizer import read_tokenizer
from berth.exporter.sentence_modules import SentenceModules, read_modules
from berth.exporter.weights import Weights
from berth.repository.manifest import SpecialTokens

# Config values that change what an encoder computes, with the one value that the graph implements.
_PLAIN_ENCODER = {
    "is_decoder": False,
    "is_causal": False,
    "add_cross_attention": False,
}
_USUAL_POSITIONS = 512


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Any
    weights: Weights
    tokenizer: Tokenizer
    special_tokens: SpecialTokens
    takes_segments: bool
    """Whether segment ids reach the model when transformers runs it."""
    tokenizer_length: int | None
    """The limit that the tokenizer was saved with. Only sentence-transformers heeds it."""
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
            from berth.exporter.torch_models import unused_positions

            unused = unused_positions(self.config)
        # With only relative positions, a config has no limit, or -1.
        positions = max(getattr(self.config, "max_position_embeddings", None) or 0, 0)
        return int(positions - unused if positions else self.tokenizer_length or _USUAL_POSITIONS)


def open_checkpoint(folder: Path) -> Checkpoint:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    config = _read_config(folder)
    if needs_torch := _beyond_the_builder(config):
        require_torch(needs_torch)
    family = FAMILIES.get(config.model_type)
    weights = Weights(folder, family.prefix if family else "")
    saved = read_tokenizer(folder, config=config)
    if saved.size > config.vocab_size:
        raise BerthError(
            f"the tokenizer has {saved.size} tokens, but the model embeds only "
            f"{config.vocab_size}. Save the tokenizer that the model was trained with."
        )
    return Checkpoint(
        folder=folder,
        config=config,
        weights=weights,
        tokenizer=saved.tokenizer,
        special_tokens=saved.special_tokens,
        takes_segments=saved.gives_segments
        and (family is None or family.has_segments)
        and getattr(config, "type_vocab_size", 2) > 1,
        tokenizer_length=saved.max_length,
        needs_torch=needs_torch,
    )


def _read_config(folder: Path) -> Any:
    path = folder / "config.json"
    if not path.exists():
        raise BerthError(
            f"{folder} has no config.json. Give the folder that save_pretrained wrote."
        )
    try:
        values = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise BerthError(f"{path} is not a JSON object: {first_line(error)}") from error
    if values.get("auto_map"):
        raise BerthError("the checkpoint needs code of its own (auto_map), which Berth never runs.")
    if (model_type := str(values.get("model_type"))) not in transformers.CONFIG_MAPPING:
        raise BerthError(
            f"config.json has model_type {model_type!r}, which transformers does not know. "
            "If another tool can write the model as ONNX, export that file."
        )
    if values.get("quantization_config"):  # Its loaders fetch kernels from the hub.
        raise BerthError(
            "config.json has a quantization_config. Export the unquantized checkpoint."
        )
    values.pop("transformers_weights", None)  # It would have transformers open any other file.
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
