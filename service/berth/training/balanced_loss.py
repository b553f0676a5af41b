"""Cross-entropy in which a rare label's rows count for more."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

# A label's rows weigh one over their "effective number" (Cui and others, 2019), which levels off
# at this. So small sets are nearly balanced, and labels with many rows are not weighted at all.
_ENOUGH_ROWS = 200


class BalancedLoss:
    """Targets are labels' indices, or for multi-label a 0 or a 1 for each label."""

    def __init__(self, targets: Tensor, labels: int) -> None:
        self.labels, self._multi_label = labels, targets.ndim > 1
        having = (targets if self._multi_label else one_hot(targets, labels)).sum(0).float()
        rows = torch.stack([len(targets) - having, having]) if self._multi_label else having
        weights = 1 / -torch.expm1(-rows.clamp(min=1) / _ENOUGH_ROWS)
        self._weights = weights * len(targets) / (weights * rows).sum(0)  # A mean of 1.

    def of_each(self, logits: Tensor, targets: Tensor) -> Tensor:
        """From `[..., rows, labels]` to `[..., rows]`."""
        weights, logits = self._weights.to(logits.device), logits.float()
        if not self._multi_label:
            wanted = one_hot(targets, self.labels) * weights
            return -(logits.log_softmax(-1) * wanted).sum(-1)
        each = binary_cross_entropy_with_logits(logits, targets.expand_as(logits), reduction="none")
        return (each * torch.where(targets > 0, weights[1], weights[0])).sum(-1)

    def __call__(
        self, outputs: dict[str, Tensor], targets: Tensor, num_items_in_batch: int | None = None
    ) -> Tensor:
        """As the Trainer's `compute_loss_func`."""
        total = self.of_each(outputs["logits"], targets).sum()
        return total / (num_items_in_batch or targets.numel())
