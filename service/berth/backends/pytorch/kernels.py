"""The operations that a GPU fuses, in plain PyTorch. `fused.py` overrides each."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from berth.backends.pytorch.batch import Batch

# With a bias, scores for all of a long row's queries at once would take gigabytes.
_QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class ScoreTerms:
    """The masks and biases that apply to `q @ k`. Distances are laid out as in `DistanceBias`."""

    window: int | None = None
    causal: bool = False
    marks: Tensor | None = None
    """`[tokens]`. A key that is 1 here is hidden."""
    bias: Tensor | None = None
    """`[heads, distances]`"""
    buckets: Tensor | None = None
    """`[distances]`, which index the next two."""
    by_query: Tensor | None = None
    """`[heads, queries, buckets]`"""
    by_key: Tensor | None = None
    """`[heads, keys, buckets]`"""

    @property
    def has_bias(self) -> bool:
        return any(term is not None for term in (self.marks, self.bias, self.buckets))


class Kernels:
    def add_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        rms: bool,
    ) -> Tensor:
        """Returns the norm of `x + residual`, and leaves the sum in `x`."""
        total = x.float() if residual is None else x.float() + residual
        if residual is not None:
            x.copy_(total)
        if rms:
            return functional.rms_norm(total, weight.shape, weight, eps).to(x.dtype)
        return functional.layer_norm(total, weight.shape, weight, bias, eps).to(x.dtype)

    def rotate(self, x: Tensor, position_ids: Tensor, rope_cache: Tensor) -> None:
        """Applies rotary position embeddings in place.

        `x` is `[tokens, heads, size]`, and `rope_cache` has cosines, then sines.
        """
        cos, sin = rope_cache[position_ids, None].chunk(2, -1)
        first, second = x.chunk(2, -1)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, picked: bool, terms: ScoreTerms
    ) -> Tensor:
        """Attention over `[tokens, heads, size]`. If `picked`, `q` has only the output tokens.

        `k` and `v` may have fewer heads.
        """
        output = torch.zeros_like(q, memory_format=torch.contiguous_format)
        position_ids = batch.position_ids[batch.output_indices] if picked else batch.position_ids
        cu_queries = batch.cu_outputs if picked else batch.cu_seqlens
        spans = (pairwise(cu_seqlens.tolist()) for cu_seqlens in (cu_queries, batch.cu_seqlens))
        for (first, last), row in zip(*spans, strict=True):
            for start in range(first, last, _QUERIES_AT_ONCE):
                queries = slice(start, min(start + _QUERIES_AT_ONCE, last))
                keys = slice(row[0], queries.stop if terms.causal and not picked else row[1])
                a, b, c = (x.transpose(0, 1)[None].float() for x in (q[queries], k[keys], v[keys]))
                bias = _bias(
                    terms, position_ids[queries, None] - batch.position_ids[keys], queries, keys
                )
                mixed = functional.scaled_dot_product_attention(
                    a, b, c, bias, scale=1.0, enable_gqa=True
                )
                output[queries] = mixed[0].transpose(0, 1)
        return output


def _bias(terms: ScoreTerms, distances: Tensor, queries: slice, keys: slice) -> Tensor | None:
    if not (terms.has_bias or terms.causal) and terms.window is None:
        return None
    bias = torch.zeros(1, *distances.shape, device=distances.device)
    if terms.bias is not None:
        bias = bias + terms.bias[:, distances + terms.bias.shape[1] // 2]
    if terms.buckets is not None:
        buckets = terms.buckets[distances + len(terms.buckets) // 2].long()[None]
        if terms.by_query is not None:
            bias = bias + terms.by_query[:, queries].take_along_dim(buckets, 2)
        if terms.by_key is not None:
            bias = bias + terms.by_key[:, keys].mT.take_along_dim(buckets, 1)
    if terms.window is not None:
        bias = bias.masked_fill(distances.abs() > terms.window, -torch.inf)
    if terms.causal:
        bias = bias.masked_fill(distances < 0, -torch.inf)
    if terms.marks is not None:
        bias = bias.masked_fill(terms.marks[keys] == 1, -torch.inf)
    return bias[None]
