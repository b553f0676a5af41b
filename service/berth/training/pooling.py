"""Mean pooling under a classifier that reads the first token.

Until it is fine-tuned, an encoder's first token says much less than the mean of all its tokens, but
transformers' classifiers read only that one. So one more layer is added, whose attention is uniform
and which does nothing else. The result is still an ordinary checkpoint for every runtime.
"""

import copy
import re
from typing import Any

import torch

_MARK = "berth_pooling_layer"
"""The key in config.json that marks the last layer as an added pooling layer."""
_VALUE = re.compile(r"\.(value|value_proj|v|v_lin|v_proj)$")
_OUTPUT = re.compile(r"(attention\.output\.dense|\.o|\.out_lin|\.o_proj)$")
# The mean is added to the first token's own state, and must drown it without overflowing fp16.
_GAIN = 64


def pool_by_mean(model: Any) -> None:
    """Adds mean pooling. Only for Berth's families, whose blocks are known to end in a norm."""
    config = model.config
    if hasattr(config, "classifier_pooling"):  # ModernBERT has a setting for it.
        config.classifier_pooling = "mean"
        return
    layers = _layers(model)
    layers.append(_averaging(layers[-1]))
    config.num_hidden_layers += 1
    setattr(config, _MARK, True)


def has_pooling_layer(model: Any) -> bool:
    return bool(getattr(model.config, _MARK, False))


def hold_pooling_layer(model: Any) -> None:
    """Freezes the pooling layer and disables its dropout, which would only blur the mean."""
    for module in _layers(model)[-1].requires_grad_(False).modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0


def remove_pooling_layer(model: Any) -> None:
    """Removes the pooling layer, which makes all tokens alike and so ruins a per-token head."""
    del _layers(model)[-1]
    model.config.num_hidden_layers -= 1
    delattr(model.config, _MARK)


def _layers(model: Any) -> torch.nn.ModuleList:
    return next(m for m in model.base_model.modules() if isinstance(m, torch.nn.ModuleList))


@torch.no_grad()
def _averaging(like: torch.nn.Module) -> torch.nn.Module:
    layer = copy.deepcopy(like)
    for parameter in layer.parameters():
        parameter.zero_()
    for name, module in layer.named_modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.reset_parameters()
        elif isinstance(module, torch.nn.Linear) and _VALUE.search(name):
            module.weight.fill_diagonal_(1)
        elif isinstance(module, torch.nn.Linear) and _OUTPUT.search(name):
            module.weight.fill_diagonal_(_GAIN)
    return layer
