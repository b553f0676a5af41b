"""Moves between a padded batch, `[batch, sequence, ...]`, and its real tokens, `[tokens, ...]`."""

from functools import cache, cached_property

import numpy as np
import onnx_ir as ir

from berth.exporter.onnx.builder import FLOAT, HALF, Graph, Value
from berth.model.spec import Array

# The attention bias that masks a key. fp16's value leaves room to add a score without overflow: a
# padded query may see no key, and -inf would give NaN.
_HIDDEN: dict[ir.DataType, Array] = {
    FLOAT: np.array(np.finfo(np.float32).min),
    HALF: np.array(-30_000, np.float16),
}


def hide_unless(g: Graph, condition: Value, bias: Value) -> Value:
    return g.op.Where(condition, bias, g.weight("score hidden", _HIDDEN[g.state_type]))


class Packing:
    """Finds the real tokens once. Every move after that is a single Gather."""

    def __init__(self, g: Graph, attention_mask: Value) -> None:
        self._g, self._mask = g, attention_mask
        self._head_slices = cache(self._make_head_slices)
        self._token_slices = cache(self._make_token_slices)
        self._is_real = g.op.Cast(attention_mask, to=ir.DataType.BOOL)
        self.length = g.size(attention_mask, 1)
        self.position_ids = g.op.Unsqueeze(g.axis_range(attention_mask, 1), [0])
        """`[1, sequence]`: 0, 1, 2..."""
        shown = g.weight("score shown", np.array(0, g.state_type.numpy()))
        self.attention_bias = g.op.Unsqueeze(hide_unless(g, self._is_real, shown), [1, 2])
        """`[batch, 1, 1, sequence]`: added to attention scores, it hides the padding."""

    def gather(self, x: Value) -> Value:
        """`[batch, sequence]` to `[tokens]`."""
        return self._g.op.Gather(self._g.op.Reshape(x, [-1]), self._real_indices)

    def spread(self, x: Value) -> Value:
        """`[tokens, width]` to `[batch, sequence, width]`. What lands on padding means nothing."""
        return self._g.op.Gather(x, self._tokens)

    def pick(self, x: Value, positions: Value) -> Value:
        """`[tokens, width]` to `[batch * picks, width]`, for `[batch, picks]` positions."""
        op = self._g.op
        return op.Gather(x, op.Reshape(op.GatherElements(self._tokens, positions, axis=1), [-1]))

    @cached_property
    def token_positions(self) -> Value:
        """`[tokens]`: each token's place in its row."""
        op = self._g.op
        return self.gather(op.Expand(self.position_ids, op.Shape(self._mask)))

    @cached_property
    def first_positions(self) -> Value:
        """`[batch, 1]` zeros."""
        op = self._g.op
        return op.Mul(op.Slice(self._mask, [0], [1], [1]), self._g.integers(0))

    @cached_property
    def lengths(self) -> Value:
        """`[batch]`: each sequence's number of real tokens, in int32."""
        return self._g.op.Cast(self._lengths, to=ir.DataType.INT32)

    @cached_property
    def _lengths(self) -> Value:
        return self._g.along("ReduceSum", self._counted, 1, keepdims=0)

    def align_left(self, x: Value) -> Value:
        """Like `spread`, with each row's tokens first, wherever the mask has its padding."""
        return self._g.op.Gather(x, self._left_tokens)

    def from_left(self, x: Value, width: int) -> Value:
        """Undoes `align_left`."""
        return self._g.op.Gather(self._g.op.Reshape(x, [-1, width]), self._left_places)

    @cached_property
    def _counted(self) -> Value:
        return self._g.op.Cast(self._is_real, to=ir.DataType.INT64)

    @cached_property
    def _left_tokens(self) -> Value:
        g, op = self._g, self._g.op
        starts = op.Unsqueeze(op.CumSum(self._lengths, g.integers(0), exclusive=1), [1])
        return op.Min(
            op.Add(starts, self.position_ids), op.Sub(op.Size(self._real_indices), g.integers(1))
        )

    @cached_property
    def _left_places(self) -> Value:
        g, op = self._g, self._g.op
        position_ids = op.CumSum(self._counted, g.integers(1), exclusive=1)
        return self.gather(op.Add(op.Sub(self.flat_indices, self.position_ids), position_ids))

    def split_heads(self, x: Value, heads: int, size: int) -> Value:
        """`[tokens, heads * size]` to `[batch, heads, sequence, size]`."""
        op = self._g.op
        return op.Gather(op.Reshape(x, [-1, size]), self._head_slices(heads))

    def merge_heads(self, x: Value, heads: int, size: int) -> Value:
        """Undoes `split_heads`."""
        op = self._g.op
        slices = op.Gather(op.Reshape(x, [-1, size]), self._token_slices(heads))
        return op.Reshape(slices, [-1, heads * size])

    @cached_property
    def flat_indices(self) -> Value:
        """`[batch, sequence]`: each place's index in the flattened batch."""
        g, op = self._g, self._g.op
        row_starts = op.Mul(g.axis_range(self._mask, 0), self.length)
        return op.Add(op.Unsqueeze(row_starts, [1]), self.position_ids)

    @cached_property
    def _flat_mask(self) -> Value:
        return self._g.op.Reshape(self._counted, [-1])

    @cached_property
    def _real_indices(self) -> Value:
        """`[tokens]`: where each real token lies in the flattened batch."""
        return self._g.op.Reshape(self._g.op.NonZero(self._flat_mask), [-1])

    @cached_property
    def _tokens(self) -> Value:
        """`[batch, sequence]`: which packed token lies at each place."""
        g, op = self._g, self._g.op
        # A padded place repeats the token before it (index -1, the last, if there is none).
        running = op.Sub(op.CumSum(self._flat_mask, g.integers(0)), g.integers(1))
        return op.Reshape(running, op.Shape(self._mask))

    def _make_head_slices(self, heads: int) -> Value:
        """`[batch, heads, sequence]`: where each head's slice lies among the packed tokens'."""
        g, op = self._g, self._g.op
        starts = op.Unsqueeze(op.Mul(self._tokens, g.integers(heads)), [1])
        return op.Add(starts, op.Unsqueeze(self._head_range(heads), [1]))

    def _make_token_slices(self, heads: int) -> Value:
        """`[tokens, heads]`: where each real token's slices lie among the padded heads'."""
        g, op = self._g, self._g.op
        length = self.length
        row_starts = op.Mul(g.axis_range(self._mask, 0), op.Mul(length, g.integers(heads)))
        starts = op.Add(op.Unsqueeze(row_starts, [1]), self.position_ids)
        return op.Add(
            op.Unsqueeze(self.gather(starts), [1]), op.Mul(self._head_range(heads), length)
        )

    def _head_range(self, heads: int) -> Value:
        g = self._g
        return g.op.Range(g.integers(0), g.integers(heads), g.integers(1))


class NoPacking(Packing):
    """Leaves the padding in, so that no shape depends on the data, as TensorRT wants."""

    def gather(self, x: Value) -> Value:
        return self._g.op.Reshape(x, [-1])

    def spread(self, x: Value) -> Value:
        op = self._g.op
        return op.Reshape(x, op.Concat(op.Shape(self._mask), op.Shape(x, start=1), axis=0))

    def split_heads(self, x: Value, heads: int, size: int) -> Value:
        op = self._g.op
        by_head = op.Reshape(self.spread(x), [0, 0, heads, size])
        return op.Transpose(by_head, perm=[0, 2, 1, 3])

    def merge_heads(self, x: Value, heads: int, size: int) -> Value:
        op = self._g.op
        return op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [-1, heads * size])

    @cached_property
    def _tokens(self) -> Value:
        return self.flat_indices


LAYOUTS = {"unpadded": Packing, "padded": NoPacking}
