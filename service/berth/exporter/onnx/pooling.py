"""From every token's state to one vector for each row, as sentence-transformers pools."""

import numpy as np
import onnx_ir as ir

from berth.exporter.onnx.builder import Graph, Value
from berth.model.spec import Pool, Pooling


def pool(
    g: Graph, states: Value, attention_mask: Value, step: Pool, marks: Value | None = None
) -> Value:
    """Pools `states`, `[batch, sequence, hidden]`. The padding may hold any finite values.

    Tokens that are 1 in `marks` are left out.
    """

    def as_weights(mask: Value) -> Value:
        return g.along("Unsqueeze", g.op.Cast(mask, to=ir.DataType.FLOAT), 2)

    real = as_weights(attention_mask)
    kept = g.op.Mul(real, g.op.Sub(1.0, as_weights(marks))) if marks else real
    return g.op.Concat(*(_pool_by(g, states, real, kept, mode) for mode in step.modes), axis=1)


def normalize(g: Graph, x: Value) -> Value:
    return g.op.Div(x, g.op.Max(g.along("ReduceL2", x, 1), 1e-12))


def _pool_by(g: Graph, states: Value, real: Value, kept: Value, mode: Pooling) -> Value:
    op = g.op

    def total(x: Value) -> Value:
        return g.along("ReduceSum", x, 1, keepdims=0)

    if mode == "cls" and kept is real:
        return op.Gather(states, g.integers(0), axis=1)
    if mode == "max":
        lowest = g.weight("lowest state", np.array(np.finfo(np.float32).min))
        shown = op.Where(op.Cast(kept, to=ir.DataType.BOOL), states, lowest)
        return g.along("ReduceMax", shown, 1, keepdims=0)
    weights = kept
    if mode == "weightedmean":
        weights = op.Mul(op.CumSum(real, g.integers(1)), kept)
    elif mode in ("cls", "lasttoken"):
        counts = op.CumSum(kept, g.integers(1), reverse=int(mode == "lasttoken"))
        weights = op.Mul(op.Cast(op.Equal(counts, 1.0), to=ir.DataType.FLOAT), kept)
    count = op.Sqrt(total(weights)) if mode == "mean_sqrt_len_tokens" else total(weights)
    return op.Div(total(op.Mul(states, weights)), count)
