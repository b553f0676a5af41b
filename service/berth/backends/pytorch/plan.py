"""An encoder's operations, recorded as steps that hold their weights on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from berth.backends.pytorch import layers
from berth.backends.pytorch.attention import SelfAttention
from berth.backends.pytorch.batch import Batch
from berth.backends.pytorch.kernels import Kernels
from berth.backends.pytorch.weights import Weights
from berth.errors import BerthError, first_line
from berth.model.forward import forward
from berth.model.spec import Attention, Embeddings, Encoder, Linear, Norm, Pool, Splade
from berth.repository.layout import DESCRIPTION_FILE


@dataclass(frozen=True)
class Step:
    function: Callable[..., Tensor]
    """Takes the batch, and then the values of earlier steps."""
    inputs: tuple[int | None, ...]


class Plan:
    """Keeps no view of the encoder's arrays, which would keep their whole file."""

    def __init__(
        self, encoder: Encoder, max_length: int, device: torch.device, kernels: Kernels
    ) -> None:
        recorder = Recorder(Weights(device), max_length, kernels)
        try:
            forward(recorder, encoder)
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise BerthError(f"{DESCRIPTION_FILE} is damaged: {first_line(error)}") from error
        self._steps = recorder.steps
        self._last_reader = {at: i for i, step in enumerate(self._steps) for at in step.inputs}

    @torch.inference_mode()
    def run(self, batch: Batch) -> Tensor:
        """Only queues work on a GPU, and reads nothing back, so a CUDA graph can capture it."""
        values: dict[int | None, Tensor] = {}
        for index, step in enumerate(self._steps):
            values[index] = step.function(batch, *map(values.get, step.inputs))
            for at in step.inputs:
                if self._last_reader[at] == index:
                    values.pop(at, None)
        return values[len(self._steps) - 1].float()


class Recorder:
    """A value is the index of the step that gives it."""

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
        return y if residual is None else self._add(layers.add, y, residual)

    def norm(self, x: int, norm: Norm) -> int:
        layer = layers.AddNorm(norm, self._weights, self._kernels)
        last = self.steps[x]
        if x < len(self.steps) - 1 or last.function is not layers.add:
            return self._add(layer, x, None)
        # The norm adds in place, so whoever reads the sum later finds it in the first term.
        term, residual = last.inputs
        self.steps[x] = Step(layers.same, (term,))
        return self._add(layer, x, residual)

    def attend(self, x: int, attention: Attention, picks: str | None = None) -> int:
        layer = SelfAttention(
            attention, bool(picks), self._max_length, self._weights, self._kernels
        )
        return self._add(layer, x)

    def pick(self, x: int, picks: str) -> int:
        return self._add(layers.pick, x)

    def pool(self, x: int, pool: Pool) -> int:
        return self._add(partial(layers.pool, pool.modes), x)

    def splade(self, x: int, step: Splade) -> int:
        decoder = layers.Dense(step.decoder, self._weights)
        return self._add(partial(layers.splade, decoder, step.blocks, step.mode, step.logs), x)

    def normalize(self, x: int) -> int:
        return self._add(layers.normalize, x)

    def neighbours(self, x: int, size: int) -> int:
        return self._add(partial(layers.neighbours, size), x)

    def per_token(self, x: int, block: Callable[[int], int]) -> int:
        return block(x)

    def _add(self, function: Callable[..., Tensor], *inputs: int | None) -> int:
        self.steps.append(Step(function, inputs))
        return len(self.steps) - 1
