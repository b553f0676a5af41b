"""What a runtime implements, for one batch. States are packed: `[tokens, width]`, no padding."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from berth.model.spec import Attention, Embeddings, Linear, Norm, Pool, Splade

T = TypeVar("T")


class Operations(Protocol[T]):
    def embed(self, embeddings: Embeddings) -> T:
        """The sum of the tables' rows for the batch's tokens."""

    def linear(self, x: T, layer: Linear, *, gate: T | None = None, residual: T | None = None) -> T:
        """The layer's output, times `gate`, plus `residual`."""

    def norm(self, x: T, norm: Norm) -> T: ...

    def attend(self, x: T, attention: Attention, picks: str | None = None) -> T:
        """Self-attention within each row, up to its output layer. Only `picks` are queries."""

    def pick(self, x: T, picks: str) -> T:
        """Each row's `first` token, or its `masks`."""

    def pool(self, x: T, pool: Pool) -> T: ...

    def splade(self, x: T, step: Splade) -> T: ...

    def normalize(self, x: T) -> T: ...

    def neighbours(self, x: T, size: int) -> T:
        """`[tokens, size * width]`: the states around each token, with zeros outside its row."""

    def per_token(self, x: T, block: Callable[[T], T]) -> T:
        """`block(x)`. It treats each token alone, so a runtime may give it a few at a time."""
