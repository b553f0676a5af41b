"""The steps of a plan, except attention.

No step may mix a padding token into a sequence, because its values can be NaN.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

from berth.backends.pytorch.batch import Batch
from berth.backends.pytorch.kernels import Kernels
from berth.backends.pytorch.weights import Weights
from berth.model.spec import Linear, Norm, Pool, Pooling

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}


class Dense:
    def __init__(self, layer: Linear, weights: Weights) -> None:
        if layer.int8:
            raise ValueError(f"{layer.name} is in int8")
        self._weight = weights.shared(layer.weight)
        self._bias = None if layer.bias is None else weights.shared(layer.bias)
        self._narrow_bias = None if self._bias is None else self._bias.to(self._weight.dtype)
        self._activation = _ACTIVATIONS[layer.activation] if layer.activation else None

    def __call__(self, batch: Batch, x: Tensor, gate: Tensor | None = None) -> Tensor:
        y = self.outputs(batch, x, slice(None))
        return y if gate is None else y.mul_(gate)

    def outputs(self, batch: Batch, x: Tensor, part: slice) -> Tensor:
        # A second run in fp32 widens fp16 weights as it goes, so that they are held only once.
        dtype = torch.promote_types(self._weight.dtype, batch.dtype)
        bias = self._bias if dtype == torch.float32 else self._narrow_bias
        bias = None if bias is None else bias[part]
        y = functional.linear(x.to(dtype), self._weight[part].to(dtype), bias)
        return self._activation(y) if self._activation else y


class AddNorm:
    def __init__(self, norm: Norm, weights: Weights, kernels: Kernels) -> None:
        self._weight, self._epsilon = weights.shared(norm.weight), float(norm.epsilon)
        self._bias = None if norm.bias is None else weights.shared(norm.bias)
        self._rms, self._kernels = bool(norm.rms), kernels

    def __call__(self, batch: Batch, x: Tensor, residual: Tensor | None) -> Tensor:
        shape, size = x.shape, len(self._weight)
        if residual is None and shape[1] % size == 0:
            x = x.reshape(-1, size).contiguous()  # The norm may apply to each head separately.
        # The fused kernel would read past the end of a shorter array.
        if any(v.shape != x.shape[1:] for v in (self._weight, self._bias) if v is not None) or (
            residual is not None and residual.shape != x.shape
        ):
            raise ValueError("a norm does not fit its input")
        terms = self._weight, self._bias, self._epsilon, self._rms
        return self._kernels.add_norm(x, residual, *terms).view(shape)


def embed(tables: Sequence[Tensor | None], batch: Batch) -> Tensor:
    words, *others = (
        table.index_select(0, indices)
        for table, indices in zip(
            tables, (batch.ids, batch.token_type_ids, batch.table_positions), strict=True
        )
        if table is not None
    )
    return sum(others, words.float()).to(batch.dtype)


def add(batch: Batch, x: Tensor, residual: Tensor) -> Tensor:
    return x.add_(residual)


def same(batch: Batch, x: Tensor) -> Tensor:
    return x


def pick(batch: Batch, x: Tensor) -> Tensor:
    return x.index_select(0, batch.output_indices)


def columns(part: slice, batch: Batch, x: Tensor) -> Tensor:
    return x[:, part]


def concat(batch: Batch, *parts: Tensor) -> Tensor:
    return torch.cat([part.float() for part in parts], 1)


def pool(step: Pool, batch: Batch, x: Tensor) -> Tensor:
    marks = (batch.token_type_ids == 1)[:, None] if step.skips_marked else None
    return torch.cat([_pooled(mode, batch, x, marks).float() for mode in step.modes], 1)


def splade(
    decoder: Dense, blocks: Sequence[slice], mode: str, logs: int, batch: Batch, x: Tensor
) -> Tensor:
    def saturated(y: Tensor) -> Tensor:
        return reduce(lambda y, _: y.log1p_(), range(logs), y.relu_())

    def pooled(terms: slice) -> Tensor:
        y = decoder.outputs(batch, x, terms).float()
        return _reduced(batch, saturated(y) if mode == "sum" else y, mode)

    whole = torch.cat(list(map(pooled, blocks)), 1)
    return whole if mode == "sum" else saturated(whole)


def _reduced(batch: Batch, x: Tensor, how: str) -> Tensor:
    # The checks that `unsafe` skips would wait for the device.
    return torch.segment_reduce(x.float(), how, offsets=batch.cu_seqlens, unsafe=True)


def _pooled(mode: Pooling, batch: Batch, x: Tensor, marks: Tensor | None) -> Tensor:
    """Pools each sequence's tokens, leaving out those that are true in `marks`."""
    reduced = partial(_reduced, batch)
    if mode == "cls":
        firsts = batch.cu_seqlens[:-1]
        firsts = firsts if marks is None else firsts + reduced(marks, "sum")[:, 0].int()
        return x.index_select(0, firsts.clamp(max=len(x) - 1))  # A spare row may start past it.
    if mode == "lasttoken":
        return x.index_select(0, batch.cu_seqlens[1:] - 1)
    if mode == "max":
        return reduced(x if marks is None else x.masked_fill(marks, -torch.inf), mode)
    if mode == "mean" and marks is None:
        return reduced(x, mode)
    ranks = (batch.position_ids[:, None] + 1).float()
    weights = ranks if mode == "weightedmean" else torch.ones_like(ranks)
    weights = weights if marks is None else weights.masked_fill(marks, 0)
    total = reduced(weights, "sum")
    return reduced(x * weights, "sum") / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def normalize(batch: Batch, x: Tensor) -> Tensor:
    return functional.normalize(x.float(), dim=1)


def neighbours(size: int, batch: Batch, x: Tensor) -> Tensor:
    def shifted(by: int) -> Tensor:
        is_in_row = batch.position_ids.roll(-by) == batch.position_ids + by
        return torch.where(is_in_row[:, None], x.roll(-by, 0), 0.0)

    return torch.cat([shifted(tap - size // 2) for tap in range(size)], 1)
