"""The config.json of each sentence-transformers module that follows the encoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from berth.errors import BerthError
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.sentence_config import Exact, ListedModule
from berth.model.spec import Activation, Pooling

SENTENCE, TOKENS, SCORES = "sentence_embedding", "token_embeddings", "scores"
"""The features that modules read and write."""

# In the order in which their vectors are joined.
_OLD_MODE_KEYS: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS: dict[str, Activation | None] = {
    "torch.nn.modules.linear.Identity": None,
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.SiLU": "silu",
}


class _StepConfig(Exact):
    module_input_name: str | None = None
    module_output_name: str | None = None


class DenseConfig(_StepConfig):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False


class _LayerNormConfig(_StepConfig):
    dimension: int


class _DropoutConfig(_StepConfig):
    dropout: float = 0.0


STEP_CONFIGS: dict[str, type[_StepConfig]] = {
    "Dense": DenseConfig,
    "LayerNorm": _LayerNormConfig,
    "Dropout": _DropoutConfig,
    "Normalize": _StepConfig,
}
"""The config class of each kind of module that maps a vector to another vector."""


class PoolingConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: Pooling | list[Pooling] | None = None
    include_prompt: bool = True

    @property
    def modes(self) -> list[Pooling]:
        if isinstance(self.pooling_mode, str):
            return [self.pooling_mode]
        old_keys: dict[str, Any] = self.model_extra or {}
        chosen = [mode for key, mode in _OLD_MODE_KEYS.items() if old_keys.get(key)]
        return self.pooling_mode or chosen or ["mean"]


def pooling_config(folder: Path, module: ListedModule) -> PoolingConfig:
    return read_json(PoolingConfig, folder / module.path / "config.json")


def check_steps(
    folder: Path, steps: Sequence[ListedModule], feature: str, last_feature: str | None = None
) -> None:
    """Each step must read and write `feature`, except that the last may write `last_feature`."""
    for module in steps:
        path = folder / module.path / "config.json"
        config = read_json(STEP_CONFIGS[module.kind], path, absent="{}")
        if (read := config.module_input_name or feature) != feature:
            raise BerthError(f"{module.path} has a module_input_name of {read}, not {feature}.")
        wanted = last_feature if last_feature and module is steps[-1] else feature
        if (written := config.module_output_name or feature) != wanted:
            raise BerthError(f"{module.path} has a module_output_name of {written}, not {wanted}.")
        if isinstance(config, DenseConfig):
            _check_dense(module.path, config)


def _check_dense(name: str, config: DenseConfig) -> None:
    if config.activation_function not in ACTIVATIONS:
        raise BerthError(f"{name} uses {config.activation_function}, which is not supported.")
    if config.use_residual and ACTIVATIONS[config.activation_function]:
        raise BerthError(f"{name} has both use_residual and an activation, which is not supported.")
