"""What a sentence-transformers folder adds to its encoder: pooling, layers, length, prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from berth.errors import BerthError
from berth.exporter.sources.chat import Chat
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.module_configs import ACTIVATIONS, DenseConfig
from berth.exporter.sources.sentence_config import (
    EncoderConfig,
    ListedModule,
    ModelConfig,
    encoder_config,
    is_cross_encoder,
    is_splade,
    listed_modules,
    lists_multi_vector,
    model_config,
)
from berth.exporter.sources.stack import Stack, read_stack
from berth.exporter.sources.weights import Weights
from berth.model.spec import Branches, Head, Linear, Norm, Normalize, Pool, Pooling, Step
from berth.repository.manifest import Vectors
from berth.repository.prompts import DOCUMENT, QUERY

# torch's default, which sentence-transformers' LayerNorm keeps.
_LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class SentenceModules:
    """The modules after an encoder. The defaults are sentence-transformers' for a plain model."""

    modes: list[Pooling] = field(default_factory=lambda: ["mean"])
    """Empty for a model that does not pool."""
    steps: list[Step] = field(default_factory=list)
    max_length: int | None = None
    lowercase: bool = False
    vectors: Vectors = field(default_factory=lambda: Vectors(pooling=["mean"]))
    chat: Chat | None = None

    def width(self, hidden: int) -> int:
        return _width_after(self.steps, hidden * max(len(self.modes), 1))

    @property
    def head(self) -> Head:
        if not self.modes:
            return Head(tuple(self.steps))
        if self.modes == ["cls"] and not self.vectors.skips_prompt:
            return Head(tuple(self.steps), "first")
        if self.modes == ["lasttoken"]:
            return Head(tuple(self.steps), "last")
        return Head((Pool(tuple(self.modes), self.vectors.skips_prompt), *self.steps))


def read_modules(folder: Path, hidden: int | None) -> SentenceModules:
    """Reads a dense embedder's modules. With no `hidden` size, it omits the steps after pooling."""
    stack = read_stack(folder)
    if is_splade(folder):
        raise BerthError("this is a SPLADE model, which gives no dense vector.")
    if lists_multi_vector(folder):
        raise BerthError("this is a ColBERT model, which gives no single vector for a text.")
    if is_cross_encoder(folder) or not listed_modules(folder):
        return SentenceModules()
    if not stack:
        raise BerthError("modules.json lists no Pooling, so the model gives no vector for a text.")
    return modules_of(stack, hidden)


def modules_of(stack: Stack, hidden: int | None) -> SentenceModules:
    """Reads the weights of a stack's steps, unless there is no `hidden` size."""
    model = model_config(stack.folder)
    modes: list[Pooling] = stack.pooling.modes if stack.pooling else ["mean"]
    encoder = EncoderConfig() if stack.is_static else encoder_config(stack.encoder_folder)
    chat, vectors = encoder.chat(is_pair=False), vectors_of(model, similarity="cosine")
    vectors.pooling, vectors.routes = list(modes), stack.routes
    # include_prompt has no effect with a chat template, where sentence-transformers always pools
    # the prompt, or with last-token pooling.
    has_effect = not (chat or modes == ["lasttoken"] or is_cross_encoder(stack.folder))
    vectors.skips_prompt = bool(has_effect and stack.pooling and not stack.pooling.include_prompt)
    vectors.default_prompt = _prompt_of_only_side(vectors) or vectors.default_prompt
    steps: list[Step] = []
    if hidden:
        routes = [read_steps(stack.folder, own, hidden * len(modes)) for own in stack.steps]
        for own in routes:
            own += truncation(model.truncate_dim, _width_after(own, hidden * len(modes)))
        vectors.normalized = all(own and isinstance(own[-1], Normalize) for own in routes)
        steps = routes[0] if len(routes) == 1 else [_side_by_side(routes, hidden * len(modes))]
    elif model.truncate_dim or stack.routes:
        raise BerthError(
            "the graph pools by itself, so Berth cannot tell whether it has the model's "
            f"{'Router' if stack.routes else 'truncate_dim'}. Export the model's checkpoint."
        )
    return SentenceModules(
        modes, steps, encoder.max_seq_length, encoder.do_lower_case, vectors, chat
    )


def read_steps(folder: Path, listed: Sequence[ListedModule], width: int) -> list[Step]:
    """Reads the weights of modules that passed `check_steps`. `width` is the first's input size."""
    steps: list[Step] = []
    for module in listed:
        own, size = folder / module.path, _width_after(steps, width)
        if module.kind == "Dense":
            steps.append(_dense(own, size))
        elif module.kind == "LayerNorm":
            weight, bias = (Weights(own, "norm").read(name, size) for name in ("weight", "bias"))
            steps.append(Norm(own.name, weight, bias, _LAYER_NORM_EPSILON))
        else:
            steps.append(Normalize())
    return steps


def truncation(size: int | None, width: int) -> list[Step]:
    """The step that keeps a vector's first `size` values, as `truncate_dim` does."""
    if size is None or size >= width:
        return []
    return [Linear("truncate_dim", np.eye(size, width, dtype=np.float32))]


def vectors_of(model: ModelConfig, similarity: str) -> Vectors:
    """Returns the model's prompts and similarity. `similarity` is used if the model states none."""
    return Vectors(
        prompts={name: prompt or "" for name, prompt in model.prompts.items()},
        default_prompt=model.default_prompt_name or "",
        similarity=model.similarity_fn_name or similarity,
    )


def _prompt_of_only_side(vectors: Vectors) -> str | None:
    """The name of the prompt for a route that was exported alone, and reads only one side."""
    sides = [names for names in (QUERY, DOCUMENT) if names[0] in vectors.routes]
    if len(sides) != 1 or vectors.route_count > 1:
        return None
    return next(filter(vectors.prompts.get, sides[0]), None)


def _width_after(steps: Sequence[Step], width: int) -> int:
    for step in steps:
        if isinstance(step, Linear):
            width = len(step.weight)
        elif isinstance(step, Branches):
            width = sum(_width_after(head.steps, width) for head in step.heads)
    return width


def _side_by_side(routes: list[list[Step]], width: int) -> Branches:
    if len(sizes := {_width_after(steps, width) for steps in routes}) > 1:
        raise BerthError(
            f"the Router's routes give vectors of different sizes, {sorted(sizes)}, so each is "
            "exported as a model of its own. Give --name and --route."
        )

    # A module that several routes have is in the graph once for each, under its own name.
    def named(step: Step, index: int) -> Step:
        if isinstance(step, Linear | Norm):
            return replace(step, name=f"route{index}.{step.name}")
        return step

    return Branches(
        tuple(Head(tuple(named(step, i) for step in steps)) for i, steps in enumerate(routes))
    )


def _dense(folder: Path, width: int) -> Linear:
    config, weights = read_json(DenseConfig, folder / "config.json"), Weights(folder, "linear")
    weight = weights.read("weight", config.out_features, width)
    bias = weights.read("bias", config.out_features) if config.bias else None
    if config.use_residual:  # With no activation, the residual is part of the same matmul.
        if config.out_features == width:
            weight = weight + np.eye(width, dtype=np.float32)
        else:
            weight = weight + weights.read("residual.weight", *weight.shape)
    return Linear(folder.name, weight, bias, ACTIVATIONS[config.activation_function])
