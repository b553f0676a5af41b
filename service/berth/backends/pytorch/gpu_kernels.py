"""Kernels in the Triton language. Each sums in fp32. `fused.py` launches them."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def add_norm(
    x: tensor,
    residual: tensor | None,
    weight: tensor,
    bias: tensor | None,
    output: tensor,
    eps: float,
    rms: constexpr,
    width: constexpr,
    tile: constexpr,
) -> None:
    """Residual add and norm, for one token."""
    channels = tl.arange(0, tile)
    real, at = channels < width, tl.program_id(0).to(tl.int64) * width + channels
    total = tl.load(x + at, real, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + at, real, 0.0).to(tl.float32)
        tl.store(x + at, total, real)
    centred = total
    if not rms:
        centred = tl.where(real, total - tl.sum(total) / width, 0.0)
    normed = centred / tl.sqrt(tl.sum(centred * centred) / width + eps)
    normed *= tl.load(weight + channels, real, 0.0)
    if bias is not None:
        normed += tl.load(bias + channels, real, 0.0)
    tl.store(output + at, normed, real)


@triton.jit
def rotate(
    x: tensor,
    position_ids: tensor,
    rope_cache: tensor,
    stride: constexpr,
    heads: constexpr,
    half: constexpr,
    tile_heads: constexpr,
    tile_channels: constexpr,
) -> None:
    """Rotary position embedding, in place, for one token."""
    token = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, tile_heads)[:, None], tl.arange(0, tile_channels)[None, :]
    turn = rope_cache + tl.load(position_ids + token) * 2 * half + channel
    cos, sin = tl.load(turn, channel < half, 0.0), tl.load(turn + half, channel < half, 0.0)
    real, at = (head < heads) & (channel < half), x + token * stride + head * 2 * half + channel
    first, second = tl.load(at, real, 0.0), tl.load(at + half, real, 0.0)
    tl.store(at, first * cos - second * sin, real)
    tl.store(at + half, second * cos + first * sin, real)


# The counts differ in each batch, and Triton would compile again for some of them.
@triton.jit(do_not_specialize=["query_count", "key_count"])
def attend(
    q: tensor,
    k: tensor,
    v: tensor,
    output: tensor,
    cu_seqlens: tensor,
    cu_queries: tensor,
    output_indices: tensor | None,
    marks: tensor | None,
    bias: tensor | None,
    buckets: tensor | None,
    by_query: tensor | None,
    by_key: tensor | None,
    query_count: int,
    key_count: int,
    q_stride: constexpr,
    k_stride: constexpr,
    v_stride: constexpr,
    heads: constexpr,
    group: constexpr,
    size: constexpr,
    window: constexpr,
    causal: constexpr,
    distance_count: constexpr,
    bucket_count: constexpr,
    tile_queries: constexpr,
    tile_keys: constexpr,
    tile_channels: constexpr,
) -> None:
    """Attention for one tile of queries, in one head of one sequence, with an online softmax."""
    tile, head, row = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    first_query = tl.load(cu_queries + row) + tile * tile_queries
    query_end = tl.load(cu_queries + row + 1)
    if first_query >= query_end:
        return
    queries = first_query + tl.arange(0, tile_queries)
    is_query = queries < query_end
    key_start, key_end = tl.load(cu_seqlens + row), tl.load(cu_seqlens + row + 1)
    tokens = queries
    if output_indices is not None:
        tokens = tl.load(output_indices + queries, is_query, 0)
    else:
        if window is not None:
            key_start = tl.maximum(key_start, first_query - window)
            key_end = tl.minimum(key_end, first_query + tile_queries + window)
        if causal:
            key_end = tl.minimum(key_end, first_query + tile_queries)

    channels = tl.arange(0, tile_channels)[None, :]
    in_head, is_channel = head * size + channels, channels < size
    in_key_head = head // group * size + channels
    query_rows = queries[:, None].to(tl.int64)
    q_tile = tl.load(q + query_rows * q_stride + in_head, is_query[:, None] & is_channel, 0.0)
    # Not -inf, which would give NaN while a window has hidden every key so far.
    peak = tl.full([tile_queries], -1e30, tl.float32)
    total = tl.zeros([tile_queries], tl.float32)
    mixed = tl.zeros([tile_queries, tile_channels], tl.float32)
    for start in range(key_start, key_end, tile_keys):
        keys = start + tl.arange(0, tile_keys)
        key_rows, is_key = keys[:, None].to(tl.int64), keys < key_end
        if marks is not None:
            is_key &= tl.load(marks + keys, is_key, 0) != 1
        k_tile = tl.load(k + key_rows * k_stride + in_key_head, is_key[:, None] & is_channel, 0.0)
        # The default precision would round fp32 to TF32.
        scores = tl.dot(q_tile, tl.trans(k_tile), input_precision="ieee")
        distances = tokens[:, None] - keys[None, :]
        seen = is_query[:, None] & is_key[None, :]
        if window is not None:
            seen &= tl.abs(distances) <= window
        if causal:
            seen &= distances >= 0
        distances += distance_count // 2
        if bias is not None:
            scores += tl.load(bias + head * distance_count + distances, seen, 0.0)
        if buckets is not None:
            bucket = tl.load(buckets + distances, seen, 0)
            if by_query is not None:
                lines = head * query_count + queries[:, None]
                scores += tl.load(by_query + lines * bucket_count + bucket, seen, 0.0)
            if by_key is not None:
                lines = head * key_count + keys[None, :]
                scores += tl.load(by_key + lines * bucket_count + bucket, seen, 0.0)
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        v_tile = tl.load(v + key_rows * v_stride + in_key_head, is_key[:, None] & is_channel, 0.0)
        mixed = tl.dot(
            weights.to(v_tile.dtype), v_tile, mixed * fade[:, None], input_precision="ieee"
        )
        total, peak = total * fade + tl.sum(weights, 1), new_peak
    mixed /= tl.where(is_query, total, 1.0)[:, None]
    tl.store(output + query_rows * heads * size + in_head, mixed, is_query[:, None] & is_channel)
