"""Splits a text into paragraphs, and into chunks of a limited size that end at sentences."""

from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np
import regex

from berth.tokenization.spans import without_spaces
from berth.tokenization.tokenizer import Integers, Tokens

_CLOSERS = r"""[\p{Pe}\p{Pf}"']{0,4}+"""
_STOP = rf"[\p{{Sentence_Terminal}}…]{_CLOSERS}"
# Chinese and Japanese put no space after a sentence's end.
_WIDE_STOP = rf"[\u3002\uff01\uff1f\uff61]{_CLOSERS}(?!\p{{Sentence_Terminal}})"
# An initial, "e.g." or a title such as "Dr.". Without a list for each language, this is a guess.
_ABBREVIATION = r"\b(?:\p{L}|\p{Lu}\p{Ll}|Mrs|Prof)\."
_BLANK_LINE = r"\n[^\S\n]*+\n|\u2029"

# Text that was typed into a form often has no blank line between its paragraphs.
_PARAGRAPH_BREAK = regex.compile(rf"(?:{_BLANK_LINE}|{_STOP}(?<!{_ABBREVIATION})[^\S\n]*+\n)\s*+")
_LINE_BREAK = regex.compile(r"[\n\u2029]\s*+")
_LEAST_WRAP_WIDTH = 60

# Best first. Each match ends where the next chunk would start.
_BREAKS = [
    regex.compile(pattern)
    for pattern in (
        rf"{_STOP}(?<!{_ABBREVIATION})\s++(?!\p{{Ll}})|{_WIDE_STOP}\s*+|(?:{_BLANK_LINE})\s*+",
        rf"{_STOP}(?<!{_ABBREVIATION})\s++|\n\s*+",
        r"\s++",
    )
]


def paragraphs(text: str) -> Iterator[tuple[int, int]]:
    """Each paragraph's start and end, without the space around it.

    Each line is a paragraph, as in a chat. In a hard-wrapped text, a paragraph ends only at a
    blank line, or at a line break that follows a sentence's end.
    """
    pattern = _PARAGRAPH_BREAK if _is_hard_wrapped(text) else _LINE_BREAK
    breaks = (match.end() for match in pattern.finditer(text))
    spans = (without_spaces(text, *span) for span in pairwise(chain([0], breaks, [len(text)])))
    return ((start, end) for start, end in spans if start < end)


def _is_hard_wrapped(text: str) -> bool:
    """Whether most lines end because the next word would pass the width of the longest."""
    lines = [line.rstrip() for line in text.split("\n")]
    width = max(map(len, lines))
    is_full = [
        len(line) + 1 + len(following.split(maxsplit=1)[0]) > width
        for line, following in pairwise(lines)
        if line and following
    ]
    return width >= _LEAST_WRAP_WIDTH and 2 * sum(is_full) > len(is_full)


def by_sentence(text: str, tokens: Tokens, size: int) -> Iterator[slice]:
    """Runs of at most `size` tokens, with no gap or overlap. An empty text has one empty run.

    Each ends at the last break of the best kind that it holds.
    """
    return (chunk for chunk, _ in with_context(text, tokens, size, 0))


def with_context(
    text: str, tokens: Tokens, size: int, context: int, *, by_paragraph: bool = False
) -> Iterator[tuple[slice, slice]]:
    """Chunks as `by_sentence` makes them, each with the window in which it is read.

    A window has at most `size` tokens: its chunk, and up to `context` more on either side.
    With `by_paragraph`, it stays within one paragraph.
    """
    count = len(tokens)
    cuts = _cuts(text, tokens) if count > size else []
    inner = _tokens_after(_PARAGRAPH_BREAK, text, tokens).tolist() if by_paragraph else []
    for begin, end in pairwise([0, *sorted(set(inner) - {0, count}), count]):
        start = begin
        while end - (first := max(begin, start - context)) > size:
            full = first + size - context
            lasts = (int(kind[kind.searchsorted(full, "right") - 1]) for kind in cuts)
            stop = next((last for last in lasts if last > start), full)
            yield slice(start, stop), slice(first, stop + context)
            start = stop
        yield slice(start, end), slice(first, end)


def _cuts(text: str, tokens: Tokens) -> list[Integers]:
    """For each kind of break, the tokens that may start a chunk, in order and from 0."""
    cuts = [_tokens_after(pattern, text, tokens) for pattern in _BREAKS]
    # Several tokens may share one character.
    cuts.append(np.flatnonzero(tokens.offsets[1:, 0] >= _ends(tokens)[:-1]) + 1)
    return [np.append(0, kind) for kind in cuts]


def _tokens_after(pattern: regex.Pattern[str], text: str, tokens: Tokens) -> Integers:
    """The index of the token that follows each match."""
    places = np.fromiter((match.end() for match in pattern.finditer(text)), np.int64)
    return _ends(tokens).searchsorted(places, "right")


def _ends(tokens: Tokens) -> Integers:
    return np.maximum.accumulate(tokens.offsets[:, 1])
