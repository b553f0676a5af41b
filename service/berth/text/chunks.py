"""Cuts a text into chunks of so many tokens, between sentences where it can."""

from collections.abc import Iterator

import numpy as np
import regex

from berth.text.tokenizer import Integers, Tokens

_CLOSERS = r"""[\p{Pe}\p{Pf}"']{0,4}+"""
_STOP = rf"[\p{{Sentence_Terminal}}…]{_CLOSERS}"
# Chinese and Japanese put no space after theirs.
_WIDE_STOP = rf"[\u3002\uff01\uff1f\uff61]{_CLOSERS}(?!\p{{Sentence_Terminal}})"
# An initial, "e.g." or a title such as "Dr.". Without a list for each language, this is a guess.
_ABBREVIATION = r"\b(?:\p{L}|\p{Lu}\p{Ll}|Mrs|Prof)\."

# Best first. Each match ends where the next chunk would start.
_BREAKS = [
    regex.compile(pattern)
    for pattern in (
        rf"{_STOP}(?<!{_ABBREVIATION})\s++(?!\p{{Ll}})|{_WIDE_STOP}\s*+|\n[^\S\n]*+\n\s*+",
        rf"{_STOP}(?<!{_ABBREVIATION})\s++|\n\s*+",
        r"\s++",
    )
]


def by_sentence(text: str, tokens: Tokens, size: int) -> Iterator[slice]:
    """Runs of at most `size` tokens, with no gap or overlap. An empty text has one empty run.

    Each ends at the last break of the best kind that it holds.
    """
    cuts, start = _cuts(text, tokens) if len(tokens) > size else [], 0
    while len(tokens) - start > size:
        full = start + size
        lasts = (int(kind[kind.searchsorted(full, "right") - 1]) for kind in cuts)
        stop = next((last for last in lasts if last > start), full)
        yield slice(start, stop)
        start = stop
    yield slice(start, len(tokens))


def _cuts(text: str, tokens: Tokens) -> list[Integers]:
    """For each kind of break, the tokens that may start a chunk, in order and from 0."""
    ends = np.maximum.accumulate(tokens.offsets[:, 1])
    cuts = []
    for pattern in _BREAKS:
        places = np.fromiter((match.end() for match in pattern.finditer(text)), np.int64)
        cuts.append(ends.searchsorted(places, "right"))
    # Several tokens may share one character.
    cuts.append(np.flatnonzero(tokens.offsets[1:, 0] >= ends[:-1]) + 1)
    return [np.append(0, kind) for kind in cuts]
