"""A bidirectional LSTM over the marked tokens among those that the head reads."""

from berth.exporter.onnx.builder import FLOAT, Graph, Value
from berth.model.spec import Lstm


def over_marked(g: Graph, x: Value, marks: Value, step: Lstm) -> Value:
    """Runs the LSTM. `x` is `[batch * picks, inputs]`, and `marks` is `[batch, picks]`."""
    op, size = g.op, step.state_weight.shape[2]
    batch, picks = g.size(marks, 0), g.size(marks, 1)
    rows = op.Unsqueeze(g.axis_range(marks, 0), [1])
    columns = op.Unsqueeze(g.axis_range(marks, 1), [0])
    first = op.ArgMax(marks, axis=1)
    last = op.Add(first, op.Sub(g.along("ReduceSum", marks, 1), g.integers(1)))

    def within(indices: Value) -> Value:
        return op.Clip(indices, g.integers(0), op.Sub(picks, g.integers(1)))

    def direction(side: int, column_at: Value, time_of: Value) -> Value:
        inputs = op.Gather(x, op.Transpose(op.Add(op.Mul(rows, picks), within(column_at))))
        input_weight, state_weight, bias = (
            g.weight(f"{step.name}.{name}", getattr(step, name))
            for name in ("input_weight", "state_weight", "bias")
        )
        # The operator has a second bias, for the states.
        weights = input_weight, state_weight, op.Pad(bias, [0, 0, 0, 4 * size])
        own = (op.Slice(weight, [side], [side + 1]) for weight in weights)
        states = op.Reshape(op.LSTM(inputs, *own, hidden_size=size), [-1, size])
        return op.Gather(states, op.Reshape(op.Add(op.Mul(within(time_of), batch), rows), [-1]))

    # Both run forwards, on reordered picks: OpenVINO gets a backward pass over ragged rows wrong.
    forward = direction(0, op.Add(first, columns), op.Sub(columns, first))
    backward = direction(1, op.Sub(last, columns), op.Sub(last, columns))
    is_marked = op.Cast(op.Reshape(marks, [-1, 1]), to=FLOAT)
    return op.Mul(op.Concat(forward, backward, axis=1), is_marked)
