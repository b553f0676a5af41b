"""The model's operations in plain numpy, on one row. It shares no code with a runtime."""

import numpy as np
from scipy.special import erf, expit, softmax

from berth.model.forward import forward
from berth.model.spec import Disentangled, DistanceBias

ACTIVATIONS = {
    None: lambda x: x,
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * expit(x),
    "tanh": np.tanh,
}
POOLINGS = {
    "cls": lambda x, ranks: x[0],
    "max": lambda x, ranks: x.max(0),
    "mean": lambda x, ranks: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, ranks: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x, ranks: np.average(x, 0, ranks),
    "lasttoken": lambda x, ranks: x[-1],
}


def run_row(encoder, ids, segments, masks=()):
    head = encoder.head
    last = max([0, *(place for place, token in enumerate(ids) if token != head.pad_id)])
    picks = {"masks": masks, "last": [last]}.get(head.picks, [0])
    return forward(NumpyOperations(ids, segments, picks), encoder).astype(np.float32)


class NumpyOperations:
    def __init__(self, ids, segments, picks):
        self._ids, self._segments = np.asarray(ids), np.asarray(segments)
        self._picks = list(picks)

    def embed(self, embeddings):
        places = np.arange(len(self._ids))
        if embeddings.pad_id is not None:
            counted = self._ids != embeddings.pad_id
            places = counted.cumsum() * counted + embeddings.pad_id
        tables = (embeddings.words, embeddings.segments, embeddings.positions)
        rows = zip(tables, (self._ids, self._segments, places), strict=True)
        return sum(table.weight[at].astype(float) for table, at in rows if table)

    def linear(self, x, layer, *, gate=None, residual=None):
        weight = layer.weight.astype(float)
        if int8 := layer.int8:  # With the rounded weights, and inputs that are not rounded.
            weight *= int8.scales[:, None] * (1 if int8.damping is None else int8.damping)
            x = x - (0 if int8.centre is None else int8.centre)
        y = ACTIVATIONS[layer.activation](x @ weight.T + (0 if layer.bias is None else layer.bias))
        return y * (1 if gate is None else gate) + (0 if residual is None else residual)

    def project(self, x, layers):
        return [self.linear(x, layer) for layer in layers]

    def norm(self, x, norm):
        y = x.reshape(len(x), x.shape[1] // len(norm.weight), len(norm.weight))
        y = y if norm.rms else y - y.mean(-1, keepdims=True)
        y = y / np.sqrt((y**2).mean(-1, keepdims=True) + norm.epsilon)
        return (y * norm.weight + (0 if norm.bias is None else norm.bias)).reshape(x.shape)

    def add(self, x, residual):
        return x + residual

    def concat(self, parts):
        return np.hstack(parts)

    def _places(self, picked):
        return np.array(self._picks, int) if picked else np.arange(len(self._ids))

    def rotate(self, x, rotary, picked=False):
        half = len(rotary.frequencies)
        heads = x.reshape(len(x), x.shape[1] // (2 * half), 2 * half)
        turns = np.exp(1j * self._places(picked)[:, None, None] * rotary.frequencies)
        pairs = (heads[..., :half] + 1j * heads[..., half:]) * turns
        return np.concatenate([pairs.real, pairs.imag], -1).reshape(x.shape)

    def attend(self, q, k, v, attention, picked=False):
        shape, size = q.shape, attention.head_size
        q, k, v = (y.reshape(len(y), y.shape[1] // size, size).swapaxes(0, 1) for y in (q, k, v))
        k, v = (y.repeat(len(q) // len(y), 0) for y in (k, v))
        position = attention.position
        distances = self._places(picked)[:, None] - self._places(False)
        scores = q @ k.mT
        if isinstance(position, DistanceBias):
            scores += position.bias[:, distances + position.bias.shape[1] // 2]
        if isinstance(position, Disentangled):
            buckets = position.buckets[distances + len(position.buckets) // 2]
            scores += np.einsum("hid,hijd->hij", q, position.keys[:, buckets])
            scores += np.einsum("hjd,hijd->hij", k, position.queries[:, buckets])
        if attention.window is not None:
            scores[:, abs(distances) > attention.window] = -np.inf
        if attention.causal:
            scores[:, distances < 0] = -np.inf
        if attention.skips_marked:
            scores[..., self._segments == 1] = -np.inf
        return (softmax(scores, -1) @ v).swapaxes(0, 1).reshape(shape)

    def attend_folded(self, q, x, attention):
        return self.attend(q, *self.project(x, (attention.key, attention.value)), attention, True)

    def pick(self, x):
        return x[self._picks]

    def lstm(self, x, step):
        size = step.state_weight.shape[2]
        output, marked = np.zeros((len(x), 2, size)), np.flatnonzero(self._segments[self._picks])
        for side, order in enumerate((marked, marked[::-1])):
            state = cell = np.zeros(size)
            for at in order:
                sums = step.input_weight[side] @ x[at] + step.state_weight[side] @ state
                write, read, keep, new = np.split(sums + step.bias[side], 4)
                cell = expit(keep) * cell + expit(write) * np.tanh(new)
                output[at, side] = state = expit(read) * np.tanh(cell)
        return output.reshape(len(x), 2 * size)

    def pool(self, x, pool):
        kept = np.flatnonzero((self._segments != 1) | (not pool.skips_marked))
        return np.concatenate([POOLINGS[mode](x[kept], kept + 1) for mode in pool.modes])[None]

    def splade(self, x, step):
        weights = np.log1p(np.maximum(self.linear(x, step.decoder), 0))
        weights = np.log1p(weights) if step.logs == 2 else weights
        return getattr(weights, step.mode)(0, keepdims=True)

    def normalize(self, x):
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    def neighbours(self, x, size):
        padded = np.pad(x, [(size // 2, size // 2), (0, 0)])
        return np.concatenate([padded[start : start + len(x)] for start in range(size)], 1)

    def per_token(self, x, block):
        return block(x)
