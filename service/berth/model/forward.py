"""The encoder's equations, for every family and every runtime."""

from collections.abc import Iterable

from berth.model.operations import Operations, T
from berth.model.spec import Encoder, FeedForward, Layer, Linear, Norm, Pool, Splade, Step


def forward(ops: Operations[T], encoder: Encoder) -> T:
    """A vector for each token, or for each pick, or for each row if the head pools."""
    x = _steps(ops, ops.embed(encoder.embeddings), encoder.embeddings.steps)
    for layer in encoder.layers:
        x = _layer(ops, x, layer, encoder.head.picks if layer is encoder.layers[-1] else None)
    return _steps(ops, _norm(ops, x, encoder.final_norm), encoder.head.steps)


def _layer(ops: Operations[T], given: T, layer: Layer, picks: str | None) -> T:
    norms = layer.attention_norm, layer.feed_forward_norm
    before, after = (norms, (None, None)) if layer.pre_norm else ((None, None), norms)

    def picked(x: T) -> T:
        return ops.pick(x, picks) if picks else x

    attended = ops.attend(_norm(ops, given, before[0]), layer.attention, picks)
    x = _norm(ops, ops.linear(attended, layer.attention.output, residual=picked(given)), after[0])
    x = ops.per_token(x, lambda x: _feed_forward(ops, x, layer.feed_forward, before[1]))
    x = _norm(ops, x, after[1])
    if convolution := layer.convolution:
        around = picked(ops.neighbours(given, convolution.size))
        x = ops.norm(ops.linear(around, convolution.taps, residual=x), convolution.norm)
    return x


def _feed_forward(ops: Operations[T], x: T, block: FeedForward, pre_norm: Norm | None) -> T:
    normed = _norm(ops, x, pre_norm)
    gate = ops.linear(normed, block.gate) if block.gate else None
    return ops.linear(ops.linear(normed, block.up, gate=gate), block.down, residual=x)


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
            case _:
                x = ops.normalize(x)
    return x


def _norm(ops: Operations[T], x: T, norm: Norm | None) -> T:
    return ops.norm(x, norm) if norm else x
