"""An encoder's operations, recorded as steps that hold their weights on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from berth.backends.pytorch import layers
from berth.backends.pytorch.attention import SelfAttention, rotate
from berth.backends.pytorch.batch import Batch
from berth.backends.pytorch.kernels import Kernels
from berth.backends.pytorch.lstm import MarkedLstm
from berth.backends.pytorch.weights import Weights
from berth.errors import BerthError, first_line
from berth.model.forward import forward
from berth.model.spec import (
    Attention,
    Embeddings,
    Encoder,
    Linear,
    Lstm,
    Norm,
    Pool,
    Rotary,
    Splade,
)
from berth.repository.layout import DESCRIPTION_FILE


@dataclass(frozen=True)
class Step:
    function: Callable[..., Tensor]
    """Takes the batch, and then the values of earlier steps."""
    inputs: tuple[int | None, ...]


class Plan:
    """An encoder's forward pass, as a list of steps.

    It copies the encoder's arrays, since a view would keep the whole file in memory.
    """

    def __init__(
        self, encoder: Encoder, max_length: int, device: torch.device, kernels: Kernels
    ) -> None:
        recorder = Recorder(Weights(device), max_length, kernels)
        try:
            forward(recorder, encoder)
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise BerthError(f"{DESCRIPTION_FILE} is damaged: {first_line(error)}") from error
        self._steps = recorder.steps
        self.can_be_captured = not any(isinstance(s.function, MarkedLstm) for s in self._steps)
        """Whether a run reads nothing back from a GPU, as a CUDA graph requires."""
        self._last_reader = {at: i for i, step in enumerate(self._steps) for at in step.inputs}

    @torch.inference_mode()
    def run(self, batch: Batch) -> Tensor:
        values: dict[int | None, Tensor] = {}
        for index, step in enumerate(self._steps):
            values[index] = step.function(batch, *map(values.get, step.inputs))
            for at in step.inputs:
                if self._last_reader[at] == index:
                    values.pop(at, None)
        return values[len(self._steps) - 1].float()


class Recorder:
    """Records operations as steps. Each value is the index of the step that produces it."""

    def __init__(self, weights: Weights, max_length: int, kernels: Kernels) -> None:
        self.steps: list[Step] = []
        self._weights, self._max_length, self._kernels = weights, max_length, kernels

    def embed(self, embeddings: Embeddings) -> int:
        tables = (embeddings.words, embeddings.segments, embeddings.positions)
        on_device = [self._weights.shared(table.weight) if table else None for table in tables]
        return self._add(partial(layers.embed, on_device))

    def linear(
        self, x: int, layer: Linear, *, gate: int | None = None, residual: int | None = None
    ) -> int:
        y = self._add(layers.Dense(layer, self._weights), x, gate)
        return y if residual is None else self.add(y, residual)

    def project(self, x: int, layers: Sequence[Linear]) -> list[int]:
        return self._columns(self.linear(x, Linear.joined(layers, layers[0].weight.dtype)), *layers)

    def add(self, x: int, residual: int) -> int:
        return self._add(layers.add, x, residual)

    def concat(self, parts: Sequence[int]) -> int:
        return self._add(layers.concat, *parts)

    def norm(self, x: int, norm: Norm) -> int:
        layer = layers.AddNorm(norm, self._weights, self._kernels)
        last = self.steps[x]
        if x < len(self.steps) - 1 or last.function is not layers.add:
            return self._add(layer, x, None)
        # The norm adds in place, so whoever reads the sum later finds it in the first term.
        term, residual = last.inputs
        self.steps[x] = Step(layers.same, (term,))
        return self._add(layer, x, residual)

    def rotate(self, x: int, rotary: Rotary, picked: bool = False) -> int:
        rope_cache = self._weights.rope_cache(rotary, self._max_length)
        return self._add(partial(rotate, self._kernels, rope_cache, picked), x)

    def attend(self, q: int, k: int, v: int, attention: Attention, picked: bool = False) -> int:
        layer = SelfAttention(attention, picked, self._max_length, self._weights, self._kernels)
        return self._add(layer, q, k, v)

    def attend_folded(self, q: int, x: int, attention: Attention) -> int:
        """Runs ordinary attention, since folding gains little on a GPU."""
        joined = Linear.joined((attention.key, attention.value), attention.query.weight.dtype)
        k, v = self._columns(self.linear(x, joined), attention.key, attention.value)
        return self.attend(q, k, v, attention, picked=True)

    def pick(self, x: int) -> int:
        return self._add(layers.pick, x)

    def lstm(self, x: int, step: Lstm) -> int:
        return self._add(MarkedLstm(step, self._weights), x)

    def pool(self, x: int, pool: Pool) -> int:
        return self._add(partial(layers.pool, pool), x)

    def splade(self, x: int, step: Splade) -> int:
        decoder = layers.Dense(step.decoder, self._weights)
        return self._add(partial(layers.splade, decoder, step.blocks, step.mode, step.logs), x)

    def normalize(self, x: int) -> int:
        return self._add(layers.normalize, x)

    def neighbours(self, x: int, size: int) -> int:
        return self._add(partial(layers.neighbours, size), x)

    def per_token(self, x: int, block: Callable[[int], int]) -> int:
        return block(x)

    def _columns(self, joined: int, *parts: Linear) -> list[int]:
        bounds = pairwise(accumulate((len(part.weight) for part in parts), initial=0))
        return [self._add(partial(layers.columns, slice(*own)), joined) for own in bounds]

    def _add(self, function: Callable[..., Tensor], *inputs: int | None) -> int:
        self.steps.append(Step(function, inputs))
        return len(self.steps) - 1
