"""The settings files of sentence-transformers, for embedding models and cross-encoders."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator

from berth.errors import BerthError
from berth.exporter.sources.chat import Chat
from berth.exporter.sources.json_files import read_json

_LISTING, MODEL_CONFIG = "modules.json", "config_sentence_transformers.json"
_OTHER_KINDS = {
    "SparseStaticEmbedding": "an inference-free sparse encoder",
    "SparseAutoEncoder": "a CSR sparse encoder",
}
ROUTERS = ("Router", "Asym")
_MULTI_VECTOR_TYPES = ("MultiVectorEncoder", "ColBERT")
_YES_NO_RERANKER = ("CrossEncoder", "Transformer", "LogitScore")
_PYLATE_DENSE = "pylate.models.Dense.Dense"


class ListedModule(BaseModel):
    path: str
    type: str

    @property
    def kind(self) -> str:
        """The class's short name if it is sentence-transformers' own, or else its full name."""
        own = self.type.startswith("sentence_transformers.") or self.type == _PYLATE_DENSE
        return self.type.rpartition(".")[2] if own else self.type


class Exact(BaseModel):
    """A config that refuses unknown keys, since they may change the model's output."""

    model_config = ConfigDict(extra="forbid")


class _Modality(Exact):
    method: Literal["forward"] = "forward"
    method_output_name: Literal["last_hidden_state", "logits"] | None = None
    format: Literal["flat", "structured", "auto"] = "auto"


class _Processing(Exact):
    chat_template: dict[str, Any] = {}


class _Loading(Exact):
    """Arguments for transformers that choose how it loads a model, and change no vector."""

    add_pooling_layer: Any = None
    attn_implementation: Any = None
    device_map: Any = None
    dtype: Any = None
    low_cpu_mem_usage: Any = None
    torch_dtype: Any = None
    trust_remote_code: Any = None
    use_cache: Any = None
    use_fast: Any = None
    use_safetensors: Any = None


class EncoderConfig(Exact):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    transformer_task: (
        Literal["feature-extraction", "sequence-classification", "fill-mask", "text-generation"]
        | None
    ) = None
    modality_config: dict[Literal["text", "message"], _Modality] = {}
    module_output_name: Literal["token_embeddings", "scores", "causal_logits"] | None = None
    processing_kwargs: _Processing | None = None
    unpad_inputs: bool | None = None
    model_args: _Loading | None = None
    model_kwargs: _Loading | None = None
    config_args: _Loading | None = None
    config_kwargs: _Loading | None = None
    tokenizer_args: _Loading | None = None
    processor_kwargs: _Loading | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """Drops null settings, so that an unknown key is accepted if it is not set."""
        is_object = isinstance(values, dict)
        return {k: v for k, v in values.items() if v is not None} if is_object else values

    def chat(self, *, is_pair: bool) -> Chat | None:
        if not (message := self.modality_config.get("message")):
            return None
        return Chat(
            is_pair, message.format, (self.processing_kwargs or _Processing()).chat_template
        )


class ModelConfig(BaseModel):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Literal["cosine", "dot", "euclidean", "manhattan"] | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None
    max_active_dims: PositiveInt | None = None

    @model_validator(mode="after")
    def _has_its_default_prompt(self) -> Self:
        if self.default_prompt_name and self.default_prompt_name not in self.prompts:
            raise ValueError("default_prompt_name is not one of its prompts")
        return self


class _Kind(BaseModel):
    model_type: str = "SentenceTransformer"


def listed_modules(folder: Path) -> list[ListedModule]:
    return read_json(list[ListedModule], folder / _LISTING, absent="[]")


def has_pooling(folder: Path) -> bool:
    return any(module.kind == "Pooling" for module in listed_modules(folder))


def has_stack(folder: Path) -> bool:
    """Whether the folder's modules make one vector for a text, or a score from such a vector."""
    kinds = {module.kind for module in listed_modules(folder)}
    is_dense = bool(kinds) and _model_type(folder) != "SparseEncoder"
    has_vector = kinds & {"Pooling", "StaticEmbedding", *ROUTERS}
    return bool(is_dense and has_vector and not lists_multi_vector(folder))


def is_splade(folder: Path) -> bool:
    return any(module.kind == "SpladePooling" for module in listed_modules(folder))


def is_cross_encoder(folder: Path) -> bool:
    return bool(listed_modules(folder)) and _model_type(folder) == "CrossEncoder"


def lists_multi_vector(folder: Path) -> bool:
    """Whether PyLate or MultiVectorEncoder saved the folder. Early PyLate names no model_type."""
    listed = listed_modules(folder)
    is_pylate = any(module.type == _PYLATE_DENSE for module in listed)
    return is_pylate or (bool(listed) and _model_type(folder) in _MULTI_VECTOR_TYPES)


def has_logit_score(folder: Path) -> bool:
    return any(module.kind == "LogitScore" for module in listed_modules(folder))


def check_modules(folder: Path) -> None:
    """Refuses a folder with modules that Berth would have to skip.

    `read_stack` checks the modules of a dense embedder in more detail.
    """
    if not (listed := listed_modules(folder)):
        return
    kinds, model_type = [module.kind for module in listed], _model_type(folder)
    if other := next(filter(None, map(_OTHER_KINDS.get, (model_type, *kinds))), None):
        raise BerthError(
            f"this is {other} ({_LISTING} lists {', '.join(kinds)}), which Berth cannot serve."
        )
    if model_type not in (
        "SentenceTransformer",
        "CrossEncoder",
        "SparseEncoder",
        *_MULTI_VECTOR_TYPES,
    ):
        raise BerthError(f"{MODEL_CONFIG} has model_type {model_type!r}, which is not supported.")
    if has_stack(folder):
        return
    if lists_multi_vector(folder):
        if kinds[0] != "Transformer" or {*kinds[1:]} - {"Dense", "Normalize", "MultiVectorMask"}:
            raise BerthError(
                f"{_LISTING} lists {', '.join(kinds)}. The only multi-vector encoder that Berth "
                "implements is a Transformer, then any Dense, MultiVectorMask and Normalize."
            )
    elif model_type == "SparseEncoder" or "SpladePooling" in kinds:
        if kinds not in (["Transformer", "SpladePooling"], ["MLMTransformer", "SpladePooling"]):
            raise BerthError(
                f"{_LISTING} lists {', '.join(kinds)}. The only sparse encoder that Berth "
                "implements is a Transformer, then SpladePooling. A Router, as in inference-free "
                "SPLADE, is not supported."
            )
    elif kinds != ["Transformer"] and (model_type, *kinds) != _YES_NO_RERANKER:
        raise unknown_modules(kinds)
    if listed[0].path or not all(re.fullmatch(r"\d_\w+", module.path) for module in listed[1:]):
        raise unusual_folder()


def unknown_modules(kinds: list[str]) -> BerthError:
    return BerthError(
        f"{_LISTING} lists {', '.join(kinds)}. Berth implements a Transformer with Pooling, or a "
        "StaticEmbedding, and then any Dense, LayerNorm, Dropout and Normalize, with at most one "
        "Router; or a cross-encoder's Transformer, alone or with LogitScore. "
        "Berth cannot skip a module."
    )


def unusual_folder() -> BerthError:
    return BerthError(
        f"{_LISTING} keeps a module in an unusual folder. "
        "Load the model with a current sentence-transformers, and save it again."
    )


def encoder_config(folder: Path) -> EncoderConfig:
    return read_json(EncoderConfig, encoder_config_path(folder), absent="{}")


def encoder_config_path(folder: Path) -> Path:
    # Early releases named this file after the architecture.
    usual = folder / "sentence_bert_config.json"
    return usual if usual.exists() else min(folder.glob("sentence_*_config.json"), default=usual)


def model_config(folder: Path) -> ModelConfig:
    return read_json(ModelConfig, folder / MODEL_CONFIG, absent="{}")


def _model_type(folder: Path) -> str:
    return read_json(_Kind, folder / MODEL_CONFIG, absent="{}").model_type
