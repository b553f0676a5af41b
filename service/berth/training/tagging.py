"""Gives each token of a text the tag that a tagger should learn for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from berth.evaluation.spans import LabelledSpan
from berth.tasks.tags import OUTSIDE, Tag, read_tags
from berth.tokenization import words
from berth.tokenization.spans import whole_words
from berth.tokenization.tokenizer import Integers, Tokens


class TaggedTokens(NamedTuple):
    tags: Integers
    """For each token, the index of its tag."""
    left_out: int
    """The entities that share a word with a longer one, or that have no token."""
    widened: int
    """The entities that start or end inside a word."""


class TokenTagger:
    """Writes entities in the scheme of a model's own tags, such as BIO or BIOES.

    Serving reads a word's tag from its first token. The other tokens get the inside tag, so that
    the aggregations that read every token find the same entities.
    """

    def __init__(self, names: Sequence[str], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._indices = {tag: names.index(name) for name, tag in read_tags(names).items()}

    def tag(self, text: str, tokens: Tokens, entities: Sequence[LabelledSpan]) -> TaggedTokens:
        outside = self._index(OUTSIDE)
        tags = np.full(len(tokens), outside)
        starts_word = np.fromiter(words.starts(self._tokenizer, text, tokens), bool, len(tokens))
        starts_word[:1] = True
        firsts = np.flatnonzero(starts_word)
        stops = np.append(firsts[1:], len(tokens))[: len(firsts)]
        # Each word's characters, as serving would report them.
        edges = zip(tokens.offsets[firsts, 0], tokens.offsets[stops - 1, 1], strict=True)
        places = np.array([whole_words(text, int(a), int(b)) for a, b in edges]).reshape(-1, 2)

        left_out = widened = 0
        for start, end, kind in sorted(entities, key=lambda span: span.start - span.end):
            own = np.flatnonzero((places[:, 0] < end) & (places[:, 1] > start))
            if not len(own) or (tags[firsts[own]] != outside).any():
                left_out += 1
                continue
            first, last = own[0], own[-1]
            widened += bool(places[first, 0] < start or places[last, 1] > end)
            tags[firsts[first] : stops[last]] = self._index(kind)
            tags[firsts[last]] = self._index(kind, closes=True)
            tags[firsts[first]] = self._index(kind, opens=True, closes=first == last)
        return TaggedTokens(tags, left_out, widened)

    def _index(self, kind: str, *, opens: bool = False, closes: bool = False) -> int:
        """The tag that says as much of this as the scheme can."""
        choices = (Tag(kind, opens, closes), Tag(kind, opens), Tag(kind))
        return next(self._indices[tag] for tag in choices if tag in self._indices)
