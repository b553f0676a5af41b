"""Attention and rotary positions, as steps of a plan."""

import torch
from torch import Tensor

from berth.backends.pytorch.batch import Batch
from berth.backends.pytorch.kernels import Kernels, ScoreTerms
from berth.backends.pytorch.layers import pick
from berth.backends.pytorch.weights import Weights
from berth.model.spec import Attention, Disentangled, DistanceBias, Rotary


def rotate(kernels: Kernels, rope_cache: Tensor, picked: bool, batch: Batch, x: Tensor) -> Tensor:
    position_ids = pick(batch, batch.position_ids) if picked else batch.position_ids
    kernels.rotate(x.view(len(x), -1, rope_cache.shape[1]), position_ids, rope_cache)
    return x


class SelfAttention:
    def __init__(
        self, spec: Attention, picked: bool, max_length: int, weights: Weights, kernels: Kernels
    ) -> None:
        _check(spec, max_length)
        self._size, self._picked, self._kernels = spec.head_size, picked, kernels
        self._window, self._causal, self._skips_marked = spec.window, spec.causal, spec.skips_marked
        self._bias = self._buckets = self._bucket_keys = self._bucket_queries = None
        match position := spec.position:
            case DistanceBias():
                self._bias = weights.shared(position.bias)
            case Disentangled():
                self._buckets = weights.shared(position.buckets)
                self._bucket_keys, self._bucket_queries = (
                    None if table is None else weights.shared(table)
                    for table in (position.keys, position.queries)
                )

    def __call__(self, batch: Batch, *parts: Tensor) -> Tensor:
        q, k, v = (part.view(len(part), -1, self._size) for part in parts)
        terms = ScoreTerms(
            self._window,
            self._causal,
            batch.token_type_ids if self._skips_marked else None,
            self._bias,
            self._buckets,
            by_query=_by_bucket(q, self._bucket_keys),
            by_key=_by_bucket(k, self._bucket_queries),
        )
        return self._kernels.attend(q, k, v, batch, self._picked, terms).flatten(1)


def _by_bucket(x: Tensor, table: Tensor | None) -> Tensor | None:
    return None if table is None else torch.bmm(x.transpose(0, 1), table.to(x.dtype).mT)


def _check(spec: Attention, max_length: int) -> None:
    """Validates the shapes, which the fused kernels do not check."""
    heads, size, position = spec.heads, spec.head_size, spec.position
    checks = [len(spec.query.weight) == heads * size, heads % spec.key_heads == 0]
    checks += [len(layer.weight) == spec.key_heads * size for layer in (spec.key, spec.value)]
    checks.append(spec.window is None or spec.window >= 0)
    distances = 2 * max_length - 1
    match position:
        case Rotary():
            checks.append(position.frequencies.shape == (size / 2,))
        case DistanceBias():
            rows, columns = position.bias.shape
            checks += [rows == heads, columns >= distances]
        case Disentangled():
            buckets = position.buckets
            shapes = {
                table.shape for table in (position.keys, position.queries) if table is not None
            }
            checks += [buckets.ndim == 1, len(buckets) >= distances, buckets.min() >= 0]
            checks += [spec.key_heads == heads, len(shapes) <= 1]
            checks += [buckets.max() < shape[1] for shape in shapes]
    if not all(checks):
        raise ValueError("the parts of an attention do not fit each other")
