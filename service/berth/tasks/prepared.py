"""A request as token ids, with what its task needs to turn the model's outputs into results."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

from berth.tasks.logits import Logits
from berth.tokenization.batch import TokenBatch
from berth.tokenization.tensorizer import TokenSequence

ResultT = TypeVar("ResultT")


@dataclass(frozen=True, slots=True)
class Encoded(Generic[ResultT]):
    """One input's sequences, and the function that decodes their outputs into its result.

    In training, an output may be longer than its sequence, by the padding of its batch.
    """

    rows: list[TokenSequence]
    decode: Callable[[Sequence[Logits]], ResultT]
    margin: Callable[[Sequence[Logits]], float] = lambda _: 0.0
    """How far the logits must move to change the answer. The default, 0, is always a close call."""
    merge: Callable[[Logits, Logits], Logits] | None = None
    """Merges two outputs, in any order, where keeping all of them would take too much memory."""
    shrink: Callable[[int, Logits], Logits] | None = None
    """Keeps only what `decode` needs of a wide output, as it arrives. It gets the row's index."""
    shared: Sequence[TokenSequence] = ()
    """Sequences that every input of the request needs, such as ColBERT's query. They run once,
    and `decode` gets their outputs before those of `rows`."""


@dataclass(frozen=True, slots=True)
class Packed(Generic[ResultT]):
    """The inputs that are one sequence each. Their outputs are decoded together, as one array."""

    inputs: Sequence[int]
    """The index in the request of each sequence's input."""
    batch: TokenBatch
    postprocess: Callable[[Logits], list[ResultT]]
    margins: Callable[[Logits], Logits]
    reply_bytes: int
    """The estimated size of the results as JSON."""


@dataclass(frozen=True, slots=True)
class Prepared(Generic[ResultT]):
    """A tokenized request. Each of its inputs is in either `packed` or `encoded`."""

    packed: Packed[ResultT] | None = None
    encoded: dict[int, Encoded[ResultT]] = field(default_factory=dict)
    """By their index: inputs that have windows, passages, or an output for each token or mask."""

    @classmethod
    def of(cls, inputs: Iterable[Encoded[ResultT]]) -> Self:
        return cls(None, dict(enumerate(inputs)))

    def __len__(self) -> int:
        return len(self.encoded) + (len(self.packed.inputs) if self.packed else 0)

    def longest(self) -> dict[int, int]:
        """For each input, the length of its longest sequence."""
        return self._by_input(max)

    def token_counts(self) -> dict[int, int]:
        """For each input, the tokens in all of its sequences."""
        return self._by_input(sum)

    def only(self, index: int) -> "Prepared[ResultT]":
        """One input, as a request of its own."""
        if not self.packed or index in self.encoded:
            return Prepared(None, {0: self.encoded[index]})
        batch = self.packed.batch.select([self.packed.inputs.index(index)])
        return Prepared(replace(self.packed, inputs=[0], batch=batch))

    def _by_input(self, reduce: Callable[[list[int]], int]) -> dict[int, int]:
        found = {
            index: reduce([0, *map(len, own.shared), *map(len, own.rows)])
            for index, own in self.encoded.items()
        }
        if self.packed:
            found.update(zip(self.packed.inputs, self.packed.batch.lengths.tolist(), strict=True))
        return found
