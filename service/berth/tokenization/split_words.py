"""A text as GLiNER reads it: split into words, each of which is tokenized alone."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from tokenizers import Tokenizer

from berth.tokenization.batch import cumulative
from berth.tokenization.tokenizer import INLINE_CHARACTERS, PIECE_CHARACTERS, Integers, Tokens

# The gliner package's rule. A longer run of letters is several words, which bounds the memory.
_WORD = re.compile(rf"\w{{1,{PIECE_CHARACTERS}}}(?:[-_]\w{{1,256}}){{0,256}}|\S")
_WORDS_AT_ONCE = 64


@dataclass(frozen=True, slots=True)
class Words:
    tokens: Tokens
    """Each token has its whole word's offsets."""
    bounds: Integers
    """Where each word's tokens start, and where the last word's end."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def within(self, tokens: slice) -> range:
        """The words whose tokens all lie in that slice."""
        first = int(self.bounds.searchsorted(tokens.start))
        return range(first, max(first, int(self.bounds.searchsorted(tokens.stop, "right")) - 1))

    def clipped(self, most: int) -> "Words":
        """A copy with only the first `most` tokens of each word."""
        lengths = np.diff(self.bounds)
        kept = np.arange(len(self.tokens)) - self.bounds[:-1].repeat(lengths) < most
        tokens = Tokens(self.tokens.ids[kept], self.tokens.offsets[kept])
        return Words(tokens, cumulative(np.minimum(lengths, most)))


def split_words(tokenizer: Tokenizer, text: str, limit: int) -> Words:
    """Tokenize word by word, stopping early once there are more than `limit` tokens.

    Words with no token are left out.
    """
    ids, offsets, count = [np.zeros(0, np.int64)], [np.zeros((0, 2), np.int64)], 0
    for matches in _in_groups(_WORD.finditer(text)):
        words = [match.group() for match in matches]
        options = {"is_pretokenized": True, "add_special_tokens": False}
        # encode_batch releases the GIL, which for a short text costs more than the tokenizing.
        if len(text) <= INLINE_CHARACTERS:
            encoding = tokenizer.encode(words, **options)
        else:
            [encoding] = tokenizer.encode_batch([words], **options)
        ids.append(np.array(encoding.ids, np.int64))
        offsets.append(
            np.array([match.span() for match in matches])[np.array(encoding.word_ids, int)]
        )
        if (count := count + len(encoding)) > limit:
            break
    tokens = Tokens(np.concatenate(ids), np.concatenate(offsets))
    starts = np.flatnonzero(np.diff(tokens.offsets[:, 0], prepend=-1))
    return Words(tokens, np.append(starts, len(tokens)))


def _in_groups(matches: Iterator[re.Match[str]]) -> Iterator[list[re.Match[str]]]:
    while group := list(islice(matches, _WORDS_AT_ONCE)):
        yield group
