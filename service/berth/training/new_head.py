"""Initializes a new output layer from its targets' statistics, so that it converges sooner."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from berth.errors import BerthError
from berth.exporter.task_config import MULTI_LABEL
from berth.training.training_set import TrainingSet

_BERT_INIT_STD = 0.02


@contextmanager
def new_output_layer(model: Any, dataset: TrainingSet) -> Iterator[None]:
    layer, problem = output_layer(model), model.config.problem_type
    if layer.bias is None:
        raise BerthError(
            f"berth train cannot give a new head to a {model.config.model_type} model, which is a "
            "decoder. Fine-tune it with transformers or peft, and export the result."
        )
    layer.weight.data.normal_(std=_BERT_INIT_STD)
    layer.bias.data.zero_()
    has_statistics = problem in (MULTI_LABEL, "regression")
    targets = np.array([item.targets["labels"] for item in dataset.items if has_statistics])
    if len(targets) and problem == MULTI_LABEL:
        shares = (targets.sum(axis=0) + 1) / (len(targets) + 2)
        layer.bias.data.copy_(torch.tensor(shares).logit())
    if not len(targets) or problem != "regression":
        yield
        return
    # Train on standardized scores, whatever their scale, then fold the scale into the layer.
    mean, spread = float(targets.mean()), float(targets.std()) or 1.0
    with layer.register_forward_hook(lambda _, __, scores: scores.float() * spread + mean):
        yield
    layer.weight.data.mul_(spread)
    layer.bias.data.mul_(spread).add_(mean)


def output_layer(model: Any) -> torch.nn.Linear:
    """Finds the head's last linear layer, which each architecture names differently."""
    encoder = set(model.base_model.modules())
    *_, last = (
        module
        for module in model.modules()
        if isinstance(module, torch.nn.Linear)
        and module not in encoder
        and module.out_features == model.config.num_labels
    )
    return last
