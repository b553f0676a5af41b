"""Reads a checkpoint's config and tokenizer, and refuses whatever the graph would get wrong."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from berth.errors import BerthError
from berth.exporter.sources.chat import Chat, for_pairs
from berth.exporter.sources.colbert import PROJECTION, read_colbert
from berth.exporter.sources.cross_encoder import (
    CrossEncoder,
    as_yes_no_reranker,
    read_cross_encoder,
)
from berth.exporter.sources.layout import CONFIG, read_config
from berth.exporter.sources.sentence_config import is_cross_encoder, listed_modules
from berth.exporter.sources.sentence_modules import SentenceModules, modules_of, read_modules
from berth.exporter.sources.splade import read_splade
from berth.exporter.sources.stack import Stack, read_stack
from berth.exporter.sources.tokenizer.given import MOST_SPARE_TOKENS, check_borrowed, open_tokenizer
from berth.exporter.sources.tokenizer.reading import read_tokenizer
from berth.exporter.sources.tokenizer.releases import gives_token_types
from berth.exporter.sources.tokenizer.saved import SavedTokenizer
from berth.exporter.sources.weights import (
    LOSSES,
    MissingWeightError,
    Placeholders,
    Weights,
    saved_class,
)
from berth.extras import require_torch
from berth.model.families import FAMILIES
from berth.model.families.base import Family
from berth.model.lengths import LONGEST_ROW, has_position_limit
from berth.model.spec import Encoder, Head, Pooling
from berth.repository.manifest import Vectors
from berth.tasks import TASKS, heads

LABELS_ARE_LOST = "berth_labels_are_lost"
"""The key of config.json that marks a merged adapter whose labels were not saved."""

_USUAL_POSITIONS = 512
# Saved by older releases of transformers, which now makes them anew.
_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")
_TASK_HEADS = ("classifier", "pre_classifier", "pooler", "qa_outputs", "score")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Any
    weights: Weights
    tokenizer: SavedTokenizer
    family: Family | None
    """None if the model has to be traced."""
    why_traced: str | None
    stack: Stack | None = None
    """Its sentence-transformers modules. In a Router, `folder` lies below the stack's."""

    @cached_property
    def sentence_modules(self) -> SentenceModules:
        if self.stack and not self.scoring_modules:
            return modules_of(self.stack, self.config.hidden_size)
        if listed_modules(self.folder):
            return read_modules(self.folder, self.config.hidden_size)
        is_causal = self._is_language_model and getattr(self.config, "is_causal", True)
        mode: Pooling = "lasttoken" if is_causal else "mean"
        chat = Chat(is_pair=False) if self.tokenizer.reference.chat_template else None
        return SentenceModules([mode], vectors=Vectors(pooling=[mode]), chat=chat)

    @cached_property
    def scoring_modules(self) -> SentenceModules | None:
        """The head of a cross-encoder that was saved as Pooling, Dense and LayerNorm modules."""
        if not (is_cross_encoder(self.folder) and (stack := read_stack(self.folder))):
            return None
        return modules_of(stack, self.config.hidden_size)

    @cached_property
    def colbert(self) -> SentenceModules:
        return read_colbert(self.folder, self.weights, self.config.hidden_size)

    @cached_property
    def cross_encoder(self) -> CrossEncoder:
        if self._is_language_model and not listed_modules(self.folder):
            return as_yes_no_reranker(self.config.model_type, self.tokenizer.reference)
        saved = read_cross_encoder(self.folder, self.config.to_dict())
        if not (saved.logit_score and saved.chat):
            return saved
        chat = for_pairs(saved.chat, self.config.model_type, self.tokenizer.reference)
        return replace(saved, chat=chat)

    @property
    def _is_language_model(self) -> bool:
        return saved_class(self.config).endswith("ForCausalLM")

    @cached_property
    def max_length(self) -> int:
        """The most tokens that the model can read at once."""
        if has_position_limit(self.config):
            return self.positions
        return max(self.positions, LONGEST_ROW)

    @cached_property
    def positions(self) -> int:
        """The number of positions in the config, minus any that are reserved, as in RoBERTa."""
        if self.family:
            unused = 0 if self.family.pad_id is None else self.family.pad_id + 1
        else:
            from berth.exporter.sources.torch_models import unused_positions

            unused = unused_positions(self.config)
        # With only relative positions, a config has no limit, or -1.
        positions = max(getattr(self.config, "max_position_embeddings", None) or 0, 0)
        stated = self.tokenizer.max_length or _USUAL_POSITIONS
        return int(positions - unused if positions else stated)

    def takes_token_types(self, task: str) -> bool:
        """Whether segment ids reached the model when it was trained."""
        family = FAMILIES.get(self.config.model_type)
        if (family and not family.has_token_types) or getattr(
            self.config, "type_vocab_size", 2
        ) < 2:
            return False
        return gives_token_types(self.tokenizer, self.config, pairs=len(TASKS[task].fields) > 1)

    def has(self, kind: heads.HeadKind) -> bool:
        if not self.family:
            return any(f"{name}.weight" in self.weights for name in ("classifier", "qa_outputs"))
        try:
            self._head(kind)
        except MissingWeightError:
            return False
        return True

    def missing_weights(self, kind: heads.HeadKind) -> list[str]:
        """The names of the head's weights that the checkpoint lacks."""
        assert self.family
        weights = Placeholders(self.weights)
        replace(self, family=type(self.family)(self.config, weights))._head(kind)
        return weights.missing

    def encoder(self, kind: heads.HeadKind) -> Encoder:
        """Builds the `Encoder` with this head. Refuses a checkpoint with weights left unread."""
        assert self.family
        encoder = self.family.encoder(self._head(kind))
        # An embedding reads the encoder, whatever was trained on top.
        on_top = {heads.POOLING: _TASK_HEADS, heads.MULTI_VECTOR: (*_TASK_HEADS, PROJECTION)}
        unread = _TASK_HEADS if self.scoring_modules else on_top.get(kind, ())
        self.refuse_unread(*unread)
        return encoder

    def refuse_unread(self, *harmless: str) -> None:
        assert self.family
        self.weights.refuse_unread([*_BUFFERS, *LOSSES, *self.family.idle_weights, *harmless])

    def _head(self, kind: heads.HeadKind) -> Head:
        if kind is heads.POOLING:
            return self.sentence_modules.head
        if kind is heads.MULTI_VECTOR:
            return self.colbert.head
        if kind is heads.SPLADE:
            return read_splade(self.folder).head(self._head(heads.MASK))
        if kind is heads.SEQUENCE and self.scoring_modules:
            return self.scoring_modules.head
        if kind is heads.SEQUENCE and self.family and (score := self.cross_encoder.logit_score):
            return self.family.logit_head(score.true_token_id, score.false_token_id)
        head: Head = getattr(self.family, f"{kind.name}_head")()
        return head


def open_checkpoint(
    folder: Path,
    tokenizer: Path | None = None,
    casing: str | None = None,
    stack: Stack | None = None,
) -> Checkpoint:
    """Reads the checkpoint in `folder`. `tokenizer`, if given, replaces the folder's own."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    config = parse_config(folder)
    kind = FAMILIES.get(config.model_type)
    why_traced = (
        kind.why_unsupported(config) if kind else f"the architecture is {config.model_type}"
    )
    if why_traced:
        require_torch(why_traced)
    weights = Weights(folder, kind.prefix if kind else "")
    if kind:
        weights.check_not_nested(f"{kind.words_name}.weight")
    saved = (
        open_tokenizer(tokenizer, casing, config) if tokenizer else read_tokenizer(folder, config)
    )
    if (saved := saved.within(config.vocab_size)).size > config.vocab_size:
        raise BerthError(
            f"the tokenizer has {saved.size} tokens, but the model embeds only "
            f"{config.vocab_size}. Give --tokenizer the one that the model was trained with."
        )
    if tokenizer:
        embeds_more = saved.size + MOST_SPARE_TOKENS < config.vocab_size
        check_borrowed(saved, tokenizer, folder, embeds_more=embeds_more)
    family = kind(config, weights) if kind and not why_traced else None
    return Checkpoint(folder, config, weights, saved, family, why_traced, stack)


def parse_config(folder: Path) -> Any:
    """config.json, as transformers' own class for it."""
    return config_of(read_config(folder), folder / CONFIG)


def config_of(values: dict[str, Any], path: Path | str) -> Any:
    """Builds transformers' config from `values`. `path` names their source in error messages."""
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
    return config
