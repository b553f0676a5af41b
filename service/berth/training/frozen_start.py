"""Starts a new classifier as logistic regression on the frozen encoder.

A few hundred rows make too few steps to train a random head, and its first gradients spoil the
encoder. Fine-tuning from a fitted head has only to improve on it.
"""

import logging
import random
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from berth.evaluation.examples import Metrics
from berth.training.featurizers import TrainRow
from berth.training.logistic import BalancedLoss, fit_logistic
from berth.training.new_head import output_layer
from berth.training.run_folder import Report
from berth.training.trainer import Trainer
from berth.training.training_set import TrainingSet

logger = logging.getLogger(__name__)

# The most rows to fit the head on. With more data, fine-tuning has enough steps to do the rest.
_MOST_ROWS = 5000
_DENSE_NAMES = ("pooler.dense", "classifier.dense", "head.dense", "pre_classifier")
_DENSE_GAIN = 0.2
# Keep the frozen model only if fine-tuning broke this many rows. Fewer may be chance.
_LEAST_ROWS_LOST = 3


class FrozenStart:
    """Fits the head of the trainer's model, and can go back to that state."""

    def __init__(self, trainer: Trainer, dataset: TrainingSet, seed: int) -> None:
        self._trainer, self._dataset = trainer, dataset
        self._model = cast(Any, trainer.model)
        loss = BalancedLoss(_targets(dataset.items), len(dataset.labels))
        if not trainer.args.label_smoothing_factor:  # Keep the loss that the caller chose.
            trainer.compute_loss_func = loss
        self._fit(loss, seed)
        self._answers = dataset.answers(trainer.run)
        self._weights = {k: v.to("cpu", copy=True) for k, v in self._model.state_dict().items()}

    def choose(self, *, keep_best: bool) -> Report:
        """Compares the frozen and fine-tuned models, and leaves the one to save in the trainer."""
        answers = self._dataset.answers(self._trainer.run)
        frozen, fine_tuned = map(self._dataset.scorer.score, (self._answers, answers))
        pairs = zip(self._answers, answers, strict=True)
        lost = sum(_is_right(*then) and not _is_right(*now) for then, now in pairs)
        is_worse = _merit(fine_tuned) < _merit(frozen) and lost >= _LEAST_ROWS_LOST
        kept = "frozen" if is_worse and keep_best else "fine_tuned"
        if kept == "frozen":
            self._model.load_state_dict(self._weights)
        elif is_worse:
            logger.warning(
                "The model scored better before its encoder was fine-tuned. "
                "With no --epochs or --learning-rate, the better of the two is saved."
            )
        candidates = {"frozen": frozen, "fine_tuned": fine_tuned}
        return {"after": candidates[kept], "candidates": candidates, "kept": kept}

    def _fit(self, loss: BalancedLoss, seed: int) -> None:
        _make_head_linear(self._model)
        items = random.Random(seed).sample(self._dataset.items, min(len(self._dataset), _MOST_ROWS))
        items.sort(key=lambda item: len(item.row))  # Rows of like length need less padding.
        logger.info("Fitting the head to the frozen encoder, on %d rows", len(items))
        layer, features = output_layer(self._model), []
        with layer.register_forward_pre_hook(lambda _, given: features.append(given[0].cpu())):
            list(self._dataset.outputs(self._trainer.run, (item.row for item in items)))
        weight, bias = fit_logistic(torch.cat(features).float(), _targets(items), loss)
        layer.load_state_dict({"weight": weight, "bias": bias})


def _targets(items: Sequence[TrainRow]) -> torch.Tensor:
    return torch.from_numpy(np.array([item.targets["labels"] for item in items]))


def _is_right(gold: str | frozenset[str], result: Any) -> bool:
    return bool(gold == (result["label"] if isinstance(gold, str) else set(result["labels"])))


def _merit(metrics: Metrics) -> float:
    """Accuracy plus macro F1. Accuracy overlooks rare labels, and macro F1 is noisy on them."""
    return float(metrics.get("accuracy", metrics.get("micro_f1")) + metrics["macro_f1"])


@torch.no_grad()
def _make_head_linear(model: Any) -> None:
    """Makes the head's hidden dense layer pass the pooled vector through, undistorted.

    tanh and GELU are nearly linear around 0, and DistilBERT's ReLU is linear above it.
    """
    for name, module in model.named_modules():
        if name.endswith(_DENSE_NAMES) and module.in_features == module.out_features:
            module.weight.zero_().fill_diagonal_(_DENSE_GAIN)
            if module.bias is not None:
                module.bias.fill_(1 if name == "pre_classifier" else 0)
