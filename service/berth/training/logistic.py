"""Logistic regression, with its penalty chosen by cross-validation.

All the folds are one problem for L-BFGS, so that a step is one matmul.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

_FOLDS = 5
# scikit-learn's C, for features whose mean squared length is 1.
_INVERSE_PENALTIES = (1, 3, 10, 30, 100, 300, 1000)
# A label's weight is the inverse of its "effective number" of rows (Cui and others, 2019), which
# levels off at this value. So small sets are nearly balanced, and large labels get equal weights.
_ENOUGH_ROWS = 200


class BalancedLoss:
    """Cross-entropy in which a rare label's rows count for more.

    Targets are labels' indices, or for multi-label a 0 or a 1 for each label.
    """

    def __init__(self, targets: Tensor, labels: int) -> None:
        self.labels, self._multi_label = labels, targets.ndim > 1
        having = (targets if self._multi_label else one_hot(targets, labels)).sum(0).float()
        rows = torch.stack([len(targets) - having, having]) if self._multi_label else having
        weights = 1 / -torch.expm1(-rows.clamp(min=1) / _ENOUGH_ROWS)
        self._weights = weights * len(targets) / (weights * rows).sum(0)  # A mean of 1.

    def of_each(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each row's loss, `[..., rows]`, from logits of shape `[..., rows, labels]`."""
        weights, logits = self._weights.to(logits.device), logits.float()
        if not self._multi_label:
            wanted = one_hot(targets, self.labels) * weights
            return -(logits.log_softmax(-1) * wanted).sum(-1)
        each = binary_cross_entropy_with_logits(logits, targets.expand_as(logits), reduction="none")
        return (each * torch.where(targets > 0, weights[1], weights[0])).sum(-1)

    def __call__(
        self, outputs: dict[str, Tensor], targets: Tensor, num_items_in_batch: int | None = None
    ) -> Tensor:
        """The batch's mean loss, with the signature of the Trainer's `compute_loss_func`."""
        total = self.of_each(outputs["logits"], targets).sum()
        return total / (num_items_in_batch or targets.numel())


def fit_logistic(features: Tensor, targets: Tensor, loss: BalancedLoss) -> tuple[Tensor, Tensor]:
    """Fits logistic regression, and returns it as a linear layer's weight and bias."""
    centre = features.mean(0)
    scale = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
    inputs = torch.cat([(features - centre) / scale, torch.ones(len(features), 1)], dim=1)
    # Folds are stratified by label. The last fold is empty, so its model learns from every row.
    label = targets.argmax(1) if targets.ndim > 1 else targets
    fold = label.argsort(stable=True).argsort() % _FOLDS
    left_out = (torch.arange(_FOLDS + 1)[:, None] == fold).float()
    # A slight penalty on the bias keeps it finite for a label that no row has.
    penalized = torch.tensor([1.0] * features.shape[1] + [0.01])
    weights = torch.zeros(_FOLDS + 1, loss.labels, inputs.shape[1], requires_grad=True)

    def losses() -> Tensor:
        """Each row's loss under each fold's model."""
        return loss.of_each((weights @ inputs.T).mT, targets)

    def minimize(inverse_penalty: float) -> None:
        def objective() -> Tensor:
            weights.grad = None
            penalty = (penalized * weights.square()).sum() / (2 * inverse_penalty)
            total = ((losses() * (1 - left_out)).sum() + penalty) / len(inputs)
            total.backward()  # type: ignore[no-untyped-call]
            return total

        torch.optim.LBFGS(
            [weights],
            max_iter=200,
            history_size=10,
            tolerance_change=1e-6,
            line_search_fn="strong_wolfe",
        ).step(objective)  # type: ignore[no-untyped-call]

    least, best = torch.inf, weights.detach()[-1].clone()
    for inverse_penalty in _INVERSE_PENALTIES:  # Each fit starts from the previous one.
        minimize(inverse_penalty)
        if (unseen := float((losses().detach() * left_out).sum())) >= least:
            break
        least, best = unseen, weights.detach()[-1].clone()
    weight = best[:, :-1] / scale
    return weight, best[:, -1] - weight @ centre
