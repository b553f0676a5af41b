"""The modules that a text passes through in a sentence-transformers folder.

Only small files are read here, so a folder is refused before its weights are downloaded.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from berth.errors import BerthError, clip
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.module_configs import (
    SCORES,
    SENTENCE,
    STEP_CONFIGS,
    PoolingConfig,
    check_steps,
    pooling_config,
)
from berth.exporter.sources.router import read_router
from berth.exporter.sources.sentence_config import (
    ROUTERS,
    ListedModule,
    check_modules,
    encoder_config,
    has_stack,
    is_cross_encoder,
    listed_modules,
    model_config,
    unknown_modules,
    unusual_folder,
)

_STATIC = "StaticEmbedding"
_MODEL2VEC = ListedModule(path="", type=f"sentence_transformers.models.{_STATIC}")
_POOLED_TASKS = (None, "feature-extraction")

Route = list[ListedModule]


@dataclass(frozen=True)
class Stack:
    """An encoder, its pooling, and the steps after that. Paths are relative to `folder`."""

    folder: Path
    encoder: ListedModule
    pooling: PoolingConfig | None
    """None for static embeddings."""
    steps: list[Route]
    """The modules after pooling, for each route. A model with no Router has one route."""
    routes: dict[str, int] = field(default_factory=dict)
    """As in the manifest's `Vectors`."""

    @property
    def is_static(self) -> bool:
        return self.encoder.kind == _STATIC

    @property
    def encoder_folder(self) -> Path:
        return self.folder / self.encoder.path


def read_stack(folder: Path, route: str | None = None) -> Stack | None:
    """Reads the modules of a model that pools into one vector. Returns None for any other model.

    If the model has a Router, `route` keeps only that route.
    """
    check_modules(folder)
    listed = listed_modules(folder)
    if route is not None and not any(module.kind in ROUTERS for module in listed):
        raise BerthError("--route is for a model that has a Router, and this one has none.")
    if not listed and _is_model2vec(folder):
        return Stack(folder, _MODEL2VEC, None, [[]])
    if not has_stack(folder):
        return None
    first_paths = r"\.?|0_\w+" if listed[0].kind in (_STATIC, *ROUTERS) else ""
    is_usual = all(re.fullmatch(r"\d+_\w+", module.path) for module in listed[1:])
    if not (is_usual and re.fullmatch(first_paths, listed[0].path)):
        raise unusual_folder()
    routes, by_type = _routes(folder, listed, route)
    parts = [_checked(folder, modules) for modules in routes.values()]
    encoder, pooling, _ = parts[0]
    if any(other[:2] != (encoder, pooling) for other in parts):
        raise BerthError(
            "the Router's routes have encoders or pooling of their own, so each is exported as a "
            f"model of its own. Give --name, and --route with one of: {', '.join(routes)}."
        )
    places = {name: list(routes).index(own) for name, own in by_type.items()}
    return Stack(folder, encoder, pooling, [steps for *_, steps in parts], places)


def _routes(
    folder: Path, listed: Route, only: str | None
) -> tuple[dict[str, Route], dict[str, str]]:
    """All the modules of each route, and the route of each `input_type`."""
    at = next((index for index, module in enumerate(listed) if module.kind in ROUTERS), None)
    if at is None:
        return {"": listed}, {}
    if is_cross_encoder(folder):
        raise BerthError("Berth cannot serve a cross-encoder that has a Router.")
    router = read_router(folder, listed[at])
    inside, by_type = router.modules(listed[at]), router.routes_by_type()
    if only is not None:
        if only not in inside:
            raise BerthError(
                f"the Router has no route {clip(only)!r}. Routes: {', '.join(inside)}."
            )
        by_type = {name: own for name, own in by_type.items() if own == only} | {"": only}
    used = (name for name in inside if name in by_type.values())
    return {name: [*listed[:at], *inside[name], *listed[at + 1 :]] for name in used}, by_type


def _checked(folder: Path, modules: Route) -> tuple[ListedModule, PoolingConfig | None, Route]:
    """One route's encoder, pooling and later steps."""
    kinds, is_scored = [module.kind for module in modules], is_cross_encoder(folder)
    is_pooled = kinds[:2] == ["Transformer", "Pooling"]
    is_static = kinds[:1] == [_STATIC] and not is_scored
    steps = modules[1 + is_pooled :]
    if not (is_pooled or is_static) or any(step.kind not in STEP_CONFIGS for step in steps):
        raise unknown_modules(kinds)
    steps = [step for step in steps if step.kind != "Dropout"]
    if is_scored and not steps:
        raise BerthError("the cross-encoder has Pooling, and no Dense after it that gives scores.")
    check_steps(folder, steps, SENTENCE, SCORES if is_scored else None)
    model = model_config(folder)
    if is_static:
        return modules[0], None, steps
    if (task := encoder_config(folder / modules[0].path).transformer_task) not in _POOLED_TASKS:
        raise BerthError(f"Berth cannot pool a transformer_task of {task}.")
    pooling = pooling_config(folder, modules[1])
    if is_scored and model.default_prompt_name and not pooling.include_prompt:
        raise BerthError(
            "Berth cannot serve a cross-encoder with a prompt and include_prompt false."
        )
    return modules[0], pooling, steps


def _is_model2vec(folder: Path) -> bool:
    """Detects model2vec by config.json, since its early releases wrote no modules.json."""
    try:
        config = read_json(dict[str, Any], folder / "config.json", absent="{}")
    except BerthError:  # Reported later, when the checkpoint's config is read.
        return False
    return config.get("model_type") == "model2vec"
