"""The one way from text to model inputs, shared by export checks and serving."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from tokenizers import Tokenizer

from berth.tokenization.batch import TokenBatch, cumulative
from berth.tokenization.tokenizer import (
    PIECE_CHARACTERS,
    BatchEncoder,
    Integers,
    TextOrPair,
    Tokens,
    tokenize,
    tokenize_many,
)

Tensors = dict[str, Integers]

CutT = TypeVar("CutT", Tokens, list[Any])

SPECIAL = -1

# A text with more characters than this for each token that fits is nearly always too long.
_CHARACTERS_PER_TOKEN = 6

# When both sides of a pair are truncated, the longer keeps the odd token. To find the longer, each
# side is tokenized only up to this many times the model's length.
_PAIR_LOOKAHEAD_ROWS = 16


@dataclass(slots=True)
class TokenSequence:
    """One sequence as the model reads it, special tokens included."""

    ids: Integers
    token_type_ids: Integers
    offsets: Integers
    """`[n, 2]`: each token's code points in its own text."""
    sources: Integers
    """Which text each token came from: 0, 1 or `SPECIAL`."""
    truncated: bool = False
    mask_positions: list[int] = field(default_factory=list)
    top_k: int = 0
    """If not 0, only this many of each mask's best tokens are needed."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def positions(self) -> Integers:
        """Each token's position in the sequence. The graph adds its family's own offset."""
        return np.arange(len(self.ids))


def pack(rows: Sequence[TokenSequence]) -> TokenBatch:
    """Pack sequences into a flat batch. Either all of them have masks, or none has."""
    input_ids = np.concatenate([row.ids for row in rows])
    cu_seqlens = cumulative([len(row.ids) for row in rows])
    types = np.concatenate([row.token_type_ids for row in rows])
    token_type_ids = types if types.any() else None
    if not rows[0].mask_positions:
        return TokenBatch(input_ids, cu_seqlens, token_type_ids)
    positions = np.array([position for row in rows for position in row.mask_positions], np.int64)
    cu_masks = cumulative([len(row.mask_positions) for row in rows])
    top_k = max(row.top_k for row in rows) if all(row.top_k for row in rows) else 0
    return TokenBatch(input_ids, cu_seqlens, token_type_ids, positions, cu_masks, top_k)


class _Template:
    """Where a tokenizer puts special tokens around one text or two, read from a sample."""

    def __init__(self, tokenizer: Tokenizer, text: str, text_pair: str | None = None) -> None:
        encoding = tokenizer.encode(text, text_pair)
        sources = [
            SPECIAL if added else source
            for added, source in zip(
                encoding.special_tokens_mask, encoding.sequence_ids, strict=True
            )
        ]
        self._parts: list[Tokens | int] = []
        runs = []
        for (source, token_type), run in groupby(
            range(len(sources)), lambda position: (sources[position], encoding.type_ids[position])
        ):
            positions = list(run)
            specials = Tokens.of(encoding)[positions[0] : positions[-1] + 1]
            self._parts.append(specials if source == SPECIAL else source)
            runs.append((source, token_type))
        self._runs = np.array(runs, np.int64).T
        self.has_types = any(encoding.type_ids)
        self.special_count = sources.count(SPECIAL)

    def fill(self, texts: Sequence[Tokens]) -> TokenSequence:
        parts = [texts[part] if isinstance(part, int) else part for part in self._parts]
        sources, token_type_ids = self._runs.repeat([len(part) for part in parts], axis=1)
        return TokenSequence(
            ids=np.concatenate([part.ids for part in parts]),
            token_type_ids=token_type_ids,
            offsets=np.concatenate([part.offsets for part in parts]),
            sources=sources,
        )


class Tensorizer:
    """Turns texts into a model's input sequences, with special tokens and truncation.

    It is thread-safe: once made, it never changes its tokenizer. A model needs at least one
    token, so with a tokenizer that adds no special tokens, an empty text becomes one pad token.
    """

    encodes_batches = True
    """Whether `encode_batch` gives the sequences that `encode` would."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        max_length: int,
        pad_id: int,
        input_names: Sequence[str],
        truncation_side: str = "right",
        split_special_tokens: bool = False,
        prompt: str = "",
    ) -> None:
        """`prompt` goes before the first text of a row that is scored as a whole."""
        self.tokenizer = tokenizer
        self.prompt = prompt
        self._keeps_end = truncation_side == "left"
        self.max_length = max_length
        self._pad_id = pad_id
        self._input_names = input_names
        word = str(tokenizer.id_to_token(pad_id))
        self._templates = {1: _Template(tokenizer, word), 2: _Template(tokenizer, word, word)}
        tokenizer.encode_special_tokens = split_special_tokens
        self._encoder = BatchEncoder(tokenizer)
        self._known: dict[str, Tokens] = {}
        self._knows_offsets = True

    @property
    def keeps_end(self) -> bool:
        """Whether truncation drops a text's start, and not its end."""
        return self._keeps_end

    @property
    def likely_fit(self) -> int:
        """The most characters that are worth giving to `encode_batch`."""
        return min(PIECE_CHARACTERS, _CHARACTERS_PER_TOKEN * self.max_length)

    def encode_batch(self, inputs: Sequence[TextOrPair], characters: int) -> TokenBatch:
        """Tokenize each text or pair into a sequence, with no truncation and no prompt.

        `characters` is the cost of the inputs, as `Task.characters` counts it.
        """
        encodings = self._encoder.encode(inputs, characters)
        if not self._templates[1].special_count:
            for encoding in encodings:
                encoding.pad(1, pad_id=self._pad_id)
        cu_seqlens = cumulative(list(map(len, encodings)))

        def flat(field: str) -> Integers:
            values = chain.from_iterable(map(attrgetter(field), encodings))
            return np.fromiter(values, np.int64, cu_seqlens[-1])

        one, two = self._templates[1].has_types, self._templates[2].has_types
        has_types = one or (two and tuple in map(type, inputs))
        return TokenBatch(flat("ids"), cu_seqlens, flat("type_ids") if has_types else None)

    @contextmanager
    def knowing(self, texts: Iterable[str], *, offsets: bool) -> Iterator["Tensorizer"]:
        """A copy that tokenizes `texts` in one call, and caches their tokens."""
        primed = copy(self)
        primed._known = tokenize_many(self.tokenizer, texts, offsets)
        primed._knows_offsets = offsets
        yield primed
        primed._known = {}

    def with_offsets(self) -> "Tensorizer":
        """A tensorizer that gives offsets, even for a text that `knowing` read without them."""
        if self._knows_offsets:
            return self
        fresh = copy(self)
        fresh._known, fresh._knows_offsets = {}, True
        return fresh

    def with_prompt(self, prompt: str) -> tuple["Tensorizer", str]:
        """For a request's prompt: the tensorizer to use, and the text to put before each input."""
        return self, self.prompt + prompt

    def cutting(self, side: str | None) -> "Tensorizer":
        """A tensorizer that truncates on `side`. None means the model's default side."""
        if side is None:
            return self
        turned = copy(self)
        turned._keeps_end = side == "left"
        return turned

    def tokenize(self, text: str, limit: int | None = None) -> Tokens:
        """Tokenize `text`, stopping early once there are more than `limit` tokens."""
        return self._known.get(text) or tokenize(self.tokenizer, text, limit)

    def room(self, text_count: int, length: int | None = None) -> int:
        """How many tokens of text fit in a row of `length`, beside its special tokens."""
        return (length or self.max_length) - self._templates[text_count].special_count

    def join(self, *texts: Tokens) -> TokenSequence:
        """Put special tokens around one text or two, which must fit."""
        row = self._templates[len(texts)].fill(texts)
        if len(row):
            return row
        ids = np.array([self._pad_id])
        return TokenSequence(ids, 0 * ids, np.zeros((1, 2), np.int64), np.array([SPECIAL]))

    def tokenize_to_cut(self, text: str, limit: int) -> Tokens:
        """Like `tokenize`, from the end of the text that `cut` keeps."""
        known = self._known.get(text)
        return known or tokenize(self.tokenizer, text, limit, from_end=self._keeps_end)

    def cut(self, tokens: CutT, length: int | None) -> CutT:
        """At most `length` tokens or windows, truncated on the model's side."""
        if self._keeps_end and length is not None:
            return tokens[max(0, len(tokens) - length) :]
        return tokens[:length]

    def tokenize_side(self, text: str) -> Tokens:
        """As much of one side of a pair as `fit` needs."""
        return self.tokenize_to_cut(text, self.room(2) * _PAIR_LOOKAHEAD_ROWS)

    def encode(self, text: str, text_pair: str | None = None) -> TokenSequence:
        """A text or a pair as one sequence, truncated if need be."""
        text = self.prompt + text
        if text_pair is None:
            return self.fit(self.tokenize_to_cut(text, self.room(1)))
        return self.fit(self.tokenize_side(text), self.tokenize_side(text_pair))

    def fit(self, *texts: Tokens) -> TokenSequence:
        """Join one text or two, truncated if need be. A pair is truncated on its longer side."""
        room = self.room(len(texts))
        if sum(map(len, texts)) <= room:
            return self.join(*texts)
        lengths = share_room(len(texts[0]), len(texts[1]), room) if len(texts) == 2 else (room,)
        row = self.join(*map(self.cut, texts, lengths))
        row.truncated = True
        return row

    def tensorize(
        self,
        batch: TokenBatch,
        *,
        length_buckets: Sequence[int] = (),
        batch_buckets: Sequence[int] = (),
    ) -> Tensors:
        """Pad a batch into exactly the graph's inputs, up to the smallest buckets that hold it."""
        if spare := _bucket(len(batch), batch_buckets) - len(batch):
            # Spare rows repeat a real one, since attention over no tokens at all is undefined.
            batch = batch.select([*range(len(batch)), *[int(batch.lengths.argmin())] * spare])
        lengths = batch.lengths
        real = np.arange(_bucket(int(lengths.max()), length_buckets)) < lengths[:, None]
        tensors = {
            "input_ids": _pad(batch.input_ids, real, self._pad_id),
            "attention_mask": real.astype(np.int64),
        }
        if "token_type_ids" in self._input_names:
            tensors["token_type_ids"] = _pad(batch.token_type_ids, real, 0)
        if "mask_positions" in self._input_names:
            counts = batch.mask_counts
            read = np.arange(max(1, counts.max())) < counts[:, None]
            tensors["mask_positions"] = _pad(batch.mask_positions, read, 0)
        return tensors


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each side of a pair may keep: the shorter gets up to half of the room."""
    kept = min(first, second, room // 2)
    return (room - kept, kept) if first > second else (kept, room - kept)


def _pad(values: Integers | None, real: np.ndarray, filler: int) -> Integers:
    padded = np.full(real.shape, filler, np.int64)
    if values is not None:
        padded[real] = values
    return padded


def _bucket(size: int, buckets: Sequence[int]) -> int:
    if buckets and size > max(buckets):
        raise ValueError(f"{size} does not fit the largest bucket, {max(buckets)}")
    return min((bucket for bucket in buckets if bucket >= size), default=size)
