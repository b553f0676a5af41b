"""Loads a tokenizer and runs it over texts of any size, in bounded memory."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer
from tokenizers.models import BPE
from tokenizers.normalizers import BertNormalizer

Integers = NDArray[np.int64]
TextOrPair = str | tuple[str, str]

# A long text is tokenized in pieces, each with a margin of its neighbours' characters, so that
# the tokens at a seam are the ones that the whole text would give.
PIECE_CHARACTERS = 8192
MARGIN_CHARACTERS = 512
INLINE_CHARACTERS = 1500
"""Up to this size, text is tokenized on the calling thread, so the event loop may do it itself."""
_PRINTABLE = frozenset(map(chr, range(0x20, 0x7F)))


@dataclass(frozen=True, slots=True)
class Tokens:
    """The tokens of one text, without special tokens. Offsets are `[n, 2]`, in code points."""

    ids: Integers
    offsets: Integers
    text: str | None = None
    """The whole text, where a chat template needs it. None in a partial slice."""

    @classmethod
    def of(cls, encoding: Encoding) -> Self:
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)
        return cls(np.array(encoding.ids, np.int64), offsets)

    @classmethod
    def without_offsets(cls, encoding: Encoding) -> Self:
        return cls(np.array(encoding.ids, np.int64), np.zeros((len(encoding), 2), np.int64))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, span: slice) -> "Tokens":
        ids = self.ids[span]
        return Tokens(ids, self.offsets[span], self.text if len(ids) == len(self.ids) else None)

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(np.append(self.ids, other.ids), np.vstack([self.offsets, other.offsets]))


def parse_tokenizer(serialized: str) -> Tokenizer:
    """Read a `tokenizer.json`, less any settings left over from training."""
    tokenizer: Tokenizer = Tokenizer.from_str(serialized)
    drop_training_settings(tokenizer)
    return tokenizer


def drop_training_settings(tokenizer: Tokenizer) -> None:
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, BPE):
        tokenizer.model.dropout = None


def tokenize(
    tokenizer: Tokenizer, text: str, limit: int | None = None, *, from_end: bool = False
) -> Tokens:
    """Tokenize `text`, stopping early once there are more than `limit` tokens."""
    if len(text) <= PIECE_CHARACTERS:
        return _tokenize_whole(tokenizer, text)
    # One past the end: a token of trailing space may have an empty span that starts there.
    starts, step = range(0, len(text) + 1, PIECE_CHARACTERS), -1 if from_end else 1
    pieces, count = [], 0
    for start in starts[::step]:
        pieces.append(_piece(tokenizer, text, start))
        count += len(pieces[-1])
        if limit is not None and count > limit:
            break
    return Tokens(
        np.concatenate([piece.ids for piece in pieces[::step]]),
        np.concatenate([piece.offsets for piece in pieces[::step]]),
    )


def tokenize_many(tokenizer: Tokenizer, texts: Iterable[str], offsets: bool) -> dict[str, Tokens]:
    """Tokenize the texts of up to `PIECE_CHARACTERS` in one parallel call, and skip the rest.

    Offsets take a third of the time. Without `offsets`, every token's span is empty.
    """
    short = list({text for text in texts if len(text) <= PIECE_CHARACTERS})
    encode = tokenizer.encode_batch if offsets else tokenizer.encode_batch_fast
    read = Tokens.of if offsets else Tokens.without_offsets
    return dict(zip(short, map(read, encode(short, add_special_tokens=False)), strict=True))


class BatchEncoder:
    """Encodes texts or pairs with their special tokens. Only the ids and their types are set.

    BERT's normalizer takes a third of the tokenizer's time, and does no more to printable ASCII
    than lower its case. So such a text goes to a copy of the tokenizer that has no normalizer.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, normalizer = tokenizer, tokenizer.normalizer
        self._plain: re.Pattern[str] | None = None
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        if not (isinstance(normalizer, BertNormalizer) and set("".join(added)) <= _PRINTABLE):
            return
        # The copy shares the vocabulary but knows no added token, so it gets no text that has one.
        starts = {case(token[:1]) for token in added for case in (str.lower, str.upper)}
        self._plain = re.compile(f"[{re.escape(''.join(_PRINTABLE - starts))}]*")
        self._normalize = str.lower if normalizer.lowercase else str
        self._copy = Tokenizer(tokenizer.model)
        self._copy.pre_tokenizer = tokenizer.pre_tokenizer
        self._copy.post_processor = tokenizer.post_processor

    def encode(self, inputs: Sequence[TextOrPair], characters: int) -> list[Encoding]:
        if not self._plain:
            return _encode_many(self._tokenizer, inputs, characters)
        normalized = [self._if_plain(item, self._plain.fullmatch) for item in inputs]
        plain = [item for item in normalized if item is not None]
        others = [item for item, own in zip(inputs, normalized, strict=True) if own is None]
        quick = iter(_encode_many(self._copy, plain, characters))
        slow = iter(_encode_many(self._tokenizer, others, characters))
        return [next(slow if own is None else quick) for own in normalized]

    def _if_plain(self, item: TextOrPair, is_plain: Callable[[str], object]) -> TextOrPair | None:
        """The normalized text or pair, or None if it needs the real normalizer."""
        if isinstance(item, str):
            return self._normalize(item) if is_plain(item) else None
        first, second = map(self._normalize, item)
        return (first, second) if all(map(is_plain, item)) else None


def _encode_many(
    tokenizer: Tokenizer, inputs: Sequence[TextOrPair], characters: int
) -> list[Encoding]:
    # A batch waits for the tokenizer's threads, which the event loop must never do.
    if characters <= INLINE_CHARACTERS or not inputs:
        return [tokenizer.encode(i) if isinstance(i, str) else tokenizer.encode(*i) for i in inputs]
    encodings: list[Encoding] = tokenizer.encode_batch_fast(inputs)
    return encodings


def _piece(tokenizer: Tokenizer, text: str, start: int) -> Tokens:
    stop = start + PIECE_CHARACTERS
    origin = max(0, start - MARGIN_CHARACTERS)
    tokens = _tokenize_whole(tokenizer, text[origin : stop + MARGIN_CHARACTERS])
    offsets = tokens.offsets + origin
    own = (offsets[:, 0] >= start) & (offsets[:, 0] < stop)
    return Tokens(tokens.ids[own], offsets[own])


def _tokenize_whole(tokenizer: Tokenizer, text: str) -> Tokens:
    # encode_batch releases the GIL, which for a short text costs more than the tokenizing.
    if len(text) <= INLINE_CHARACTERS:
        return Tokens.of(tokenizer.encode(text, add_special_tokens=False))
    return Tokens.of(tokenizer.encode_batch([text], add_special_tokens=False)[0])
