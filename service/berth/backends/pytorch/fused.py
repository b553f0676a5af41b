"""A GPU's kernels: PyTorch's flash attention where it fits, and else those of `gpu_kernels.py`."""

import torch
from torch import Tensor

from berth.backends.pytorch import gpu_kernels
from berth.backends.pytorch.batch import Batch
from berth.backends.pytorch.kernels import Kernels, ScoreTerms

# Triton's matmul takes no smaller tile.
_SMALLEST_TILE = 16


class FusedKernels(Kernels):
    def __init__(self, has_flash: bool) -> None:
        self._has_flash = has_flash

    def add_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        rms: bool,
    ) -> Tensor:
        output, width = torch.empty_like(x), x.shape[1]
        gpu_kernels.add_norm[len(x),](
            x, residual, weight, bias, output, eps, rms, width, _power_of_two(width)
        )
        return output

    def rotate(self, x: Tensor, position_ids: Tensor, rope_cache: Tensor) -> None:
        tokens, heads, size = x.shape
        blocks = _power_of_two(heads), _power_of_two(size // 2)
        gpu_kernels.rotate[tokens,](
            x, position_ids, rope_cache, x.stride(0), heads, size // 2, *blocks
        )

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, picked: bool, terms: ScoreTerms
    ) -> Tensor:
        _, heads, size = q.shape
        is_half = q.dtype in (torch.float16, torch.bfloat16)
        fits_flash = is_half and size % 8 == 0 and size <= 256
        # Flash attention would place a row's picks at its end, and knows no bias.
        if self._has_flash and fits_flash and not picked and not terms.has_bias:
            return _flash_attention(q, k, v, batch, terms.window, terms.causal)
        output = q.new_empty(q.shape)
        channels = max(_power_of_two(size), _SMALLEST_TILE)
        # Larger tiles would not fit the shared memory of every GPU.
        keys = 64 if is_half and channels <= 64 else 32 if channels <= 128 else _SMALLEST_TILE
        queries = _SMALLEST_TILE if picked else keys
        most_queries = len(q) if picked else batch.longest
        by_distance = terms.bias if terms.buckets is None else terms.buckets
        by_bucket = terms.by_key if terms.by_query is None else terms.by_query
        gpu_kernels.attend[-(-most_queries // queries), heads, len(batch.cu_seqlens) - 1](
            q,
            k,
            v,
            output,
            batch.cu_seqlens,
            batch.cu_outputs if picked else batch.cu_seqlens,
            batch.output_indices if picked else None,
            terms.marks,
            terms.bias,
            terms.buckets,
            terms.by_query,
            terms.by_key,
            len(q),
            len(k),
            q_stride=q.stride(0),
            k_stride=k.stride(0),
            v_stride=v.stride(0),
            heads=heads,
            group=heads // k.shape[1],
            size=size,
            window=terms.window,
            causal=terms.causal,
            distance_count=0 if by_distance is None else by_distance.shape[-1],
            bucket_count=0 if by_bucket is None else by_bucket.shape[-1],
            tile_queries=queries,
            tile_keys=keys,
            tile_channels=channels,
            num_stages=2,
        )
        return output


def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int | None, causal: bool
) -> Tensor:
    """Variable-length flash attention, through the operator that `varlen_attn` wraps.

    From torch 2.14, `varlen_attn` prefers cuDNN on an H100, which can be slower and is not known
    to take a CUDA graph's empty rows. `num_splits` would rule cuDNN out, but torch 2.11 lacks it.
    """
    reach = -1 if window is None else window
    output: Tensor = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        cum_seq_q=batch.cu_seqlens,
        cum_seq_k=batch.cu_seqlens,
        max_q=batch.longest,
        max_k=batch.longest,
        dropout_p=0.0,
        is_causal=causal and window is None,
        return_debug_mask=False,
        scale=1.0,
        window_size_left=reach,
        window_size_right=0 if causal else reach,
    )[0]
    return output


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
