"""peft's adapter_config.json: the settings that Berth honours, and the modules that they name."""

import math
import re
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from berth.errors import BerthError
from berth.exporter.sources import layout
from berth.exporter.sources.json_files import read_json

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# Settings that can be ignored. They only chose what was trained, which the saved weights show, or
# they belong to a variant that is refused anyway.
_IDLE = {
    *("bias", "r", "rank_pattern", "lora_dropout", "eva_config", "inference_mode"),
    *("peft_version", "runtime_config", "megatron_core", "qalora_group_size"),
}

_Modules = str | list[str] | None
"""A regular expression for a module's whole name, or a list of name suffixes."""


class Adapter(BaseModel):
    """A plain LoRA adapter's config.

    Its methods take module names without `prefix`, which a model with a head puts before the names
    in its encoder.
    """

    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: Literal["SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION"] | None = None
    auto_mapping: dict[str, str] | None = None
    target_modules: _Modules = None
    exclude_modules: _Modules = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    modules_to_save: list[str] | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    # The other initializations change the base's weights too.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True

    @model_validator(mode="after")
    def _is_plain(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            if value and key not in _IDLE:
                raise ValueError(f"it sets {key}")
        return self

    def targets(self, module: str, prefix: str) -> bool:
        """Whether peft gave this module LoRA's factors."""
        if (layers := self.layers_to_transform) not in (None, []):
            lists = self.layers_pattern or r"\w+"
            pattern = lists if isinstance(lists, str) else "|".join(lists)
            found = re.search(rf"\.(?:{pattern})\.(?P<index>\d+)\.", f".{prefix}{module}")
            chosen = layers if isinstance(layers, list) else [layers]
            if not (found and int(found["index"]) in chosen):
                return False
        is_excluded = _is_named(self.exclude_modules, module, prefix)
        return _is_named(self.target_modules, module, prefix) and not is_excluded

    def saves_whole(self, weight: str, prefix: str) -> bool:
        """Whether peft trained a copy of the module that holds this weight."""
        return any(f".{module}." in f".{prefix}{weight}" for module in self.modules_to_save or ())

    def scale(self, module: str, prefix: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alphas = (alpha for key, alpha in patterns if _is_named(rf"(.*\.)?({key})", module, prefix))
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter(folder: Path) -> Adapter | None:
    if not (path := folder / layout.ADAPTER).exists():
        return None
    try:
        return read_json(Adapter, path)
    except BerthError as error:
        raise BerthError(
            f"{error} Berth merges only plain LoRA adapters. {layout.MERGE}"
        ) from error


def _is_named(modules: _Modules, module: str, prefix: str) -> bool:
    if isinstance(modules, str):
        return any(re.fullmatch(modules, name) for name in (module, prefix + module))
    return any(f".{prefix}{module}".endswith(f".{ending}") for ending in modules or ())
