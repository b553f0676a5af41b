"""Turns a span of tokens' characters into the span that a reader would mark."""

import regex

# A letter or digit of a script that puts spaces between its words. Hangul is left out because
# its particles attach to the word before them.
_SPACED = (
    r"[[\p{L}\p{N}\p{M}]--[\p{Line_Break=ID}\p{Line_Break=SA}"
    r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Tibetan}]]"
)
_INSIDE_A_WORD = regex.compile(rf"(?V1)(?<={_SPACED})(?={_SPACED})")
_LONGEST_WORD = 64


def without_spaces(text: str, start: int, end: int) -> tuple[int, int]:
    """Drop space from both ends of `text[start:end]`."""
    span = text[start:end]
    if not span.strip():
        return start, start
    return start + len(span) - len(span.lstrip()), end - len(span) + len(span.rstrip())


def whole_words(text: str, start: int, end: int) -> tuple[int, int]:
    """Drop space from both ends of `text[start:end]`, then complete any word that it cuts."""
    start, end = without_spaces(text, start, end)
    if start == end:
        return start, end
    return _word_edge(text, start, -1), _word_edge(text, end, +1)


def inside_a_word(text: str, place: int) -> bool:
    return _INSIDE_A_WORD.match(text, place) is not None


def _word_edge(text: str, place: int, step: int) -> int:
    places = range(place, place + step * _LONGEST_WORD, step)
    return next((edge for edge in places if not inside_a_word(text, edge)), place)
