"""Reads a checkpoint's config and tokenizer, and refuses whatever the graph would get wrong."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from berth.errors import BerthError, first_line
from berth.exporter.families import FAMILIES, Family
from berth.exporter.sentence_modules import SentenceModules, read_modules
from berth.exporter.weights import Weights
from berth.repository.manifest import SpecialTokens
from berth.text.tokenizer import parse_tokenizer

# Config values that change what an encoder computes, with the one value that the graph implements.
_PLAIN_ENCODER = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "is_causal": False,
    "add_cross_attention": False,
}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    family: Family
    config: Any
    weights: Weights
    tokenizer: Tokenizer
    special_tokens: SpecialTokens
    takes_segments: bool
    """Whether segment ids reach the model when transformers runs it."""
    tokenizer_length: int
    """The limit that the tokenizer was saved with. Only sentence-transformers heeds it."""

    @cached_property
    def sentence_modules(self) -> SentenceModules:
        return read_modules(self.folder, self.config.hidden_size)

    @property
    def max_length(self) -> int:
        unused = self.config.pad_token_id + 1 if self.family.positions_follow_padding else 0
        return int(self.config.max_position_embeddings - unused)


def open_checkpoint(folder: Path) -> Checkpoint:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    config = _read_config(folder)
    family = FAMILIES[config.model_type]
    weights = Weights(folder, family.prefix)
    tokenizer = _read_tokenizer(folder, config)
    return Checkpoint(
        folder=folder,
        family=family,
        config=config,
        weights=weights,
        tokenizer=parse_tokenizer(tokenizer.backend_tokenizer.to_str()),
        special_tokens=SpecialTokens(
            pad_id=tokenizer.pad_token_id,
            unknown_id=tokenizer.unk_token_id,
            mask_id=tokenizer.mask_token_id,
        ),
        takes_segments=family.has_segments
        and config.type_vocab_size > 1
        and "token_type_ids" in tokenizer.model_input_names,
        tokenizer_length=int(tokenizer.model_max_length),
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
    if (model_type := values.get("model_type")) not in FAMILIES:
        raise BerthError(
            f"config.json has model_type {model_type!r}. Berth exports: {', '.join(FAMILIES)}."
        )
    if values.get("auto_map"):
        raise BerthError("the checkpoint needs code of its own (auto_map), which Berth never runs.")
    for key, plain in _PLAIN_ENCODER.items():
        if values.get(key) not in (None, plain):
            raise BerthError(
                f"config.json sets {key} to {values[key]!r}. Berth builds only {plain!r}."
            )
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(values)
    except Exception as error:
        raise BerthError(f"{path} is not valid: {' '.join(str(error).split())}") from error


def _read_tokenizer(folder: Path, config: Any) -> Any:
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, local_files_only=True, trust_remote_code=False
        )
    except Exception as error:
        raise BerthError(
            f"the tokenizer in {folder} cannot be read: {first_line(error)}"
        ) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise BerthError(
            f"{type(tokenizer).__name__} runs only in Python, and Berth needs a tokenizer "
            "that can be saved as tokenizer.json."
        )
    vocabulary = tokenizer.get_vocab()
    # Given no files, transformers makes a tokenizer that knows only its special tokens.
    if not vocabulary.keys() - {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab(), "▁"}:
        raise BerthError(f"{folder} has no tokenizer. Call tokenizer.save_pretrained on it.")
    if (size := max(vocabulary.values()) + 1) > config.vocab_size:
        raise BerthError(
            f"the tokenizer has {size} tokens, but the model embeds only {config.vocab_size}. "
            "Save the tokenizer that the model was trained with."
        )
    if tokenizer.pad_token_id is None:
        raise BerthError("the tokenizer has no pad token. Set pad_token and save it again.")
    return tokenizer
