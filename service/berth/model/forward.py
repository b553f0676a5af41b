"""The encoder's equations, for every family and every runtime."""

from collections.abc import Iterable

from berth.model.operations import Operations, T
from berth.model.spec import (
    Attention,
    Branches,
    Encoder,
    Layer,
    Linear,
    Lstm,
    Norm,
    Pool,
    Rotary,
    Splade,
    Step,
)


def forward(ops: Operations[T], encoder: Encoder) -> T:
    """Runs the encoder and its head.

    Returns a vector for each token that the head reads, or for each sequence if the head pools.
    """
    x = _steps(ops, ops.embed(encoder.embeddings), encoder.embeddings.steps)
    for layer in encoder.layers:
        x = _layer(ops, x, layer, picked=layer is encoder.layers[-1] and bool(encoder.head.picks))
    return _steps(ops, _norm(ops, x, encoder.final_norm), encoder.head.steps)


def attention(ops: Operations[T], x: T, block: Attention, picked: bool = False) -> T:
    """Self-attention, up to its output layer. If `picked`, only the head's picks are queries."""
    if picked and block.can_fold:
        return ops.attend_folded(ops.linear(ops.pick(x), block.query), x, block)

    def positioned(x: T, norm: Norm | None, picked: bool) -> T:
        x, position = _norm(ops, x, norm), block.position
        return ops.rotate(x, position, picked) if isinstance(position, Rotary) else x

    *queries, k, v = ops.project(x, [*(() if picked else [block.query]), block.key, block.value])
    k = positioned(k, block.key_norm, picked=False)
    q = ops.linear(ops.pick(x), block.query) if picked else queries[0]
    return ops.attend(positioned(q, block.query_norm, picked), k, v, block, picked)


def _layer(ops: Operations[T], given: T, layer: Layer, picked: bool) -> T:
    norms = layer.attention_norm, layer.feed_forward_norm
    before, after = (norms, (None, None)) if layer.pre_norm else ((None, None), norms)

    def kept(x: T) -> T:
        return ops.pick(x) if picked else x

    def feed_forward(x: T) -> T:
        block, normed = layer.feed_forward, _norm(ops, x, before[1])
        gate = ops.linear(normed, block.gate) if block.gate else None
        inner = ops.linear(normed, block.up, gate=gate)
        return _output(ops, inner, block.down, layer.feed_forward_output_norm, x)

    attended = attention(ops, _norm(ops, given, before[0]), layer.attention, picked)
    x = _output(ops, attended, layer.attention.output, layer.attention_output_norm, kept(given))
    x = _norm(ops, ops.per_token(_norm(ops, x, after[0]), feed_forward), after[1])
    if convolution := layer.convolution:
        around = kept(ops.neighbours(given, convolution.size))
        x = ops.norm(ops.linear(around, convolution.taps, residual=x), convolution.norm)
    return x


def _output(ops: Operations[T], x: T, layer: Linear, norm: Norm | None, residual: T) -> T:
    """A block's last layer, added to the residual."""
    if norm:
        return ops.add(ops.norm(ops.linear(x, layer), norm), residual)
    return ops.linear(x, layer, residual=residual)


def _steps(ops: Operations[T], x: T, steps: Iterable[Step]) -> T:
    for step in steps:
        match step:
            case Linear():
                x = ops.linear(x, step)
            case Norm():
                x = ops.norm(x, step)
            case Pool():
                x = ops.pool(x, step)
            case Splade():
                x = ops.splade(x, step)
            case Lstm():
                x = ops.lstm(x, step)
            case Branches():
                x = ops.concat([_steps(ops, x, head.steps) for head in step.heads])
            case _:
                x = ops.normalize(x)
    return x


def _norm(ops: Operations[T], x: T, norm: Norm | None) -> T:
    return ops.norm(x, norm) if norm else x
