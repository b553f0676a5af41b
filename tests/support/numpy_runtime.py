"""The model's operations in plain numpy, on one row. It shares no code with a runtime."""

import numpy as np
from scipy.special import erf, expit, softmax

from berth.model.forward import forward
from berth.model.spec import Disentangled, DistanceBias, Rotary

ACTIVATIONS = {
    None: lambda x: x,
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * expit(x),
    "tanh": np.tanh,
}
POOLINGS = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, 0, np.arange(len(x)) + 1),
    "lasttoken": lambda x: x[-1],
}


def run_row(encoder, ids, segments, masks=()):
    return forward(NumpyOperations(ids, segments, masks), encoder).astype(np.float32)


class NumpyOperations:
    def __init__(self, ids, segments, masks):
        self._ids, self._segments = np.asarray(ids), np.asarray(segments)
        self._picks = {"first": [0], "masks": list(masks), None: list(range(len(ids)))}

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

    def norm(self, x, norm):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + norm.epsilon)
        return x * norm.weight + (0 if norm.bias is None else norm.bias)

    def attend(self, x, attention, picks=None):
        q, k, v = (
            self.linear(x, layer).reshape(len(x), attention.heads, -1).swapaxes(0, 1)
            for layer in (attention.query, attention.key, attention.value)
        )
        position, places = attention.position, np.arange(len(x))
        distances = places[:, None] - places
        if isinstance(position, Rotary):
            turns = np.exp(1j * places[:, None] * position.frequencies)
            pairs = ((a + 1j * b) * turns for a, b in (np.split(y, 2, -1) for y in (q, k)))
            q, k = (np.concatenate([pair.real, pair.imag], -1) for pair in pairs)
        scores = q @ k.mT
        if isinstance(position, DistanceBias):
            scores += position.bias[:, distances + position.bias.shape[1] // 2]
        if isinstance(position, Disentangled):
            buckets = position.buckets[distances + len(position.buckets) // 2]
            scores += np.einsum("hid,hijd->hij", q, position.keys[:, buckets])
            scores += np.einsum("hjd,hijd->hij", k, position.queries[:, buckets])
        if attention.window is not None:
            scores[:, abs(distances) > attention.window] = -np.inf
        return self.pick((softmax(scores, -1) @ v).swapaxes(0, 1).reshape(len(x), -1), picks)

    def pick(self, x, picks):
        return x[self._picks[picks]]

    def pool(self, x, pool):
        return np.concatenate([POOLINGS[mode](x) for mode in pool.modes])[None]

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
