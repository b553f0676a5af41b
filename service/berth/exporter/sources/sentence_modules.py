"""What a sentence-transformers folder adds to its encoder: pooling, layers, length, prompts."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from berth.errors import BerthError
from berth.exporter.sources.chat import Chat
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.sentence_config import (
    Exact,
    ListedModule,
    ModelConfig,
    check_modules,
    encoder_config,
    is_cross_encoder,
    is_splade,
    listed_modules,
    lists_multi_vector,
    model_config,
)
from berth.exporter.sources.weights import Weights
from berth.model.spec import Activation, Head, Linear, Norm, Normalize, Pool, Pooling
from berth.repository.manifest import Vectors

# In the order in which their vectors are joined.
_OLD_MODE_KEYS: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation | None] = {
    "torch.nn.modules.linear.Identity": None,
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu",
}

VectorStep = Linear | Norm | Normalize


@dataclass(frozen=True)
class SentenceModules:
    """The defaults are what sentence-transformers does with a plain checkpoint."""

    modes: list[Pooling] = field(default_factory=lambda: ["mean"])
    steps: list[VectorStep] = field(default_factory=list)
    max_length: int | None = None
    lowercase: bool = False
    vectors: Vectors = field(default_factory=lambda: Vectors(pooling=["mean"]))
    chat: Chat | None = None

    def width(self, hidden: int) -> int:
        layers = [step for step in self.steps if isinstance(step, Linear)]
        return len(layers[-1].weight) if layers else hidden * max(len(self.modes), 1)

    @property
    def head(self) -> Head:
        if not self.modes:
            return Head(tuple(self.steps))
        if self.modes == ["cls"]:
            return Head(tuple(self.steps), "first")
        if self.modes == ["lasttoken"]:
            return Head(tuple(self.steps), "last")
        return Head((Pool(tuple(self.modes)), *self.steps))


class _StepConfig(Exact):
    module_input_name: str | None = None
    module_output_name: str | None = None


class _DenseConfig(_StepConfig):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False


class _PoolingConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: Pooling | list[Pooling] | None = None
    include_prompt: Literal[True] = True


def read_modules(folder: Path, hidden: int | None) -> SentenceModules:
    """With no `hidden` size, the steps after pooling are left out."""
    check_modules(folder)
    if is_splade(folder):
        raise BerthError("this is a SPLADE model, which gives no dense vector.")
    if lists_multi_vector(folder):
        raise BerthError("this is a ColBERT model, which gives no single vector for a text.")
    if is_cross_encoder(folder) or not (listed := listed_modules(folder)):
        return SentenceModules()
    if len(listed) == 1:
        raise BerthError("modules.json lists no Pooling, so the model gives no vector for a text.")
    modes = _modes(folder / listed[1].path)
    steps = read_steps(folder, listed[2:], hidden * len(modes)) if hidden else []
    encoder, model = encoder_config(folder), model_config(folder)
    if encoder.transformer_task not in (None, "feature-extraction"):
        raise BerthError(f"Berth cannot pool a transformer_task of {encoder.transformer_task}.")
    vectors = vectors_of(model, similarity="cosine")
    vectors.normalized, vectors.pooling = listed[-1].kind == "Normalize", list(modes)
    reading = encoder.max_seq_length, encoder.do_lower_case
    return SentenceModules(modes, steps, *reading, vectors, encoder.chat(is_pair=False))


def read_steps(
    folder: Path, listed: list[ListedModule], width: int, feature: str = "sentence_embedding"
) -> list[VectorStep]:
    """The modules that each change `feature`, which has `width` values before the first."""
    steps: list[VectorStep] = []
    for module in listed:
        kind = _DenseConfig if module.kind == "Dense" else _StepConfig
        config = read_json(kind, folder / module.path / "config.json", absent="{}")
        if {config.module_input_name, config.module_output_name} - {None, feature}:
            raise BerthError(f"{module.path} sets module_input_name to other than {feature}.")
        steps.append(_dense(folder / module.path, width) if module.kind == "Dense" else Normalize())
        if isinstance(step := steps[-1], Linear):
            width = len(step.weight)
    return steps


def truncation(size: int | None, width: int) -> list[VectorStep]:
    """The step that keeps a vector's first `size` values, as `truncate_dim` does."""
    if size is None or size >= width:
        return []
    return [Linear("truncate_dim", np.eye(size, width, dtype=np.float32))]


def vectors_of(model: ModelConfig, similarity: str) -> Vectors:
    """`similarity` is the default of the model's kind."""
    return Vectors(
        prompts={name: prompt or "" for name, prompt in model.prompts.items()},
        default_prompt=model.default_prompt_name or "",
        similarity=model.similarity_fn_name or similarity,
    )


def _modes(folder: Path) -> list[Pooling]:
    config = read_json(_PoolingConfig, folder / "config.json")
    if isinstance(config.pooling_mode, str):
        return [config.pooling_mode]
    old_keys: dict[str, Any] = config.model_extra or {}
    chosen = [mode for key, mode in _OLD_MODE_KEYS.items() if old_keys.get(key)]
    return config.pooling_mode or chosen or ["mean"]


def _dense(folder: Path, width: int) -> Linear:
    config = read_json(_DenseConfig, folder / "config.json")
    if config.activation_function not in _ACTIVATIONS:
        raise BerthError(f"{folder.name} uses {config.activation_function}, which Berth lacks.")
    weights = Weights(folder, "linear")
    weight = weights.read("weight", config.out_features, width)
    bias = weights.read("bias", config.out_features) if config.bias else None
    if config.use_residual:  # With no activation, the residual is part of the same matmul.
        is_square = config.out_features == width
        identity = np.eye(width, dtype=np.float32)
        weight = weight + (
            identity if is_square else weights.read("residual.weight", *weight.shape)
        )
    return Linear(folder.name, weight, bias, _ACTIVATIONS[config.activation_function])
