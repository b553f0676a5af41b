"""What a runtime implements, for one batch. States are packed: `[tokens, width]`, no padding."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from berth.model.spec import Attention, Embeddings, Linear, Lstm, Norm, Pool, Rotary, Splade

T = TypeVar("T")


class Operations(Protocol[T]):
    def embed(self, embeddings: Embeddings) -> T:
        """The sum of the tables' rows for the batch's tokens."""

    def linear(self, x: T, layer: Linear, *, gate: T | None = None, residual: T | None = None) -> T:
        """The layer's output, times `gate`, plus `residual`."""

    def project(self, x: T, layers: Sequence[Linear]) -> Sequence[T]:
        """Applies several layers to the same input. A runtime may run them as one matmul."""

    def norm(self, x: T, norm: Norm) -> T: ...

    def add(self, x: T, residual: T) -> T:
        """The sum, which a runtime may write over `x`."""

    def concat(self, parts: Sequence[T]) -> T: ...

    def rotate(self, x: T, rotary: Rotary, picked: bool = False) -> T:
        """Applies RoPE to each head of each token, or only of the head's picks if `picked`."""

    def attend(self, q: T, k: T, v: T, attention: Attention, picked: bool = False) -> T:
        """Attention within each row, with its masks and its terms for relative positions."""

    def attend_folded(self, q: T, x: T, attention: Attention) -> T:
        """Attention from the picks to the keys and values of `x`, which need not be computed."""

    def pick(self, x: T) -> T:
        """The tokens that the head reads."""

    def lstm(self, x: T, step: Lstm) -> T: ...

    def pool(self, x: T, pool: Pool) -> T: ...

    def splade(self, x: T, step: Splade) -> T: ...

    def normalize(self, x: T) -> T: ...

    def neighbours(self, x: T, size: int) -> T:
        """`[tokens, size * width]`: the states around each token, with zeros outside its row."""

    def per_token(self, x: T, block: Callable[[T], T]) -> T:
        """`block(x)`. It treats each token alone, so a runtime may give it a few at a time."""
