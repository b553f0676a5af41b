"""Turns a span of tokens' characters into the span that a reader would mark."""

import regex

_LONGEST_WORD = 64

_SPACE = r"[\s\x1c-\x1f]"
# Soft hyphens, joiners, direction marks and the like, which normalizers often drop.
_INVISIBLE = rf"[[\p{{Cf}}\p{{Cc}}\p{{Default_Ignorable_Code_Point}}]--{_SPACE}]"
# A letter or digit of a script that puts spaces between its words. Hangul is left out because
# its particles attach to the word before them.
_SPACED = (
    r"[[\p{L}\p{N}]--[\p{Line_Break=ID}\p{Line_Break=SA}"
    r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Tibetan}]]"
)
# What may stand between two letters of a word. U+FFFD is a letter that was decoded wrongly.
# A zero-width space or a control character ends a word.
_BETWEEN = rf"[[{_INVISIBLE}\p{{Mn}}\p{{Mc}}\ufffd]--[\u200b\p{{Cc}}]]{{0,8}}"
# In any script, these are drawn as one with the character before: accents, vowel signs, jamo.
_COMBINING = r"[\p{M}\p{GCB=Extend}\p{GCB=SpacingMark}\p{GCB=ZWJ}\p{GCB=V}\p{GCB=T}]"
_INSIDE = (
    rf"(?:(?={_BETWEEN}{_SPACED})(?<={_SPACED}{_BETWEEN})"
    rf"|(?={_COMBINING})(?<=[^{_SPACE}])"
    r"|(?<=\u200d)(?=\p{Extended_Pictographic}))"
)


def _compile(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.VERSION1 | regex.DOTALL)


_INSIDE_A_WORD = _compile(_INSIDE)
_REST = f"{{0,{_LONGEST_WORD - 1}}}+"
_REST_BEFORE = _compile(rf"(?<=(?!{_INSIDE})((?:.{_INSIDE}){_REST}))")
_REST_AFTER = _compile(rf"(?:{_INSIDE}.){_REST}(?!{_INSIDE})")
_MARKS = _compile(f"{_COMBINING}*")
_FIRST_VISIBLE = _compile(rf"[^{_SPACE}{_INVISIBLE}]")
_LAST_VISIBLE = _compile(rf"(?r)[^{_SPACE}{_INVISIBLE}]")


def without_spaces(text: str, start: int, end: int) -> tuple[int, int]:
    """Drop space from both ends of `text[start:end]`."""
    span = text[start:end]
    if not span.strip():
        return start, start
    return start + len(span) - len(span.lstrip()), end - len(span) + len(span.rstrip())


def whole_words(text: str, start: int, end: int) -> tuple[int, int]:
    """Drop what cannot be seen from both ends of `text[start:end]`, then complete its words."""
    first, last = _FIRST_VISIBLE.search(text, start, end), _LAST_VISIBLE.search(text, start, end)
    if not (first and last):
        return start, start
    start, end = first.start(), last.end()
    before, after = _REST_BEFORE.match(text, start), _REST_AFTER.match(text, end)
    return before.start(1) if before else start, after.end() if after else end


def after_marks(text: str, end: int, limit: int) -> int:
    """Extend `end` over accents and vowel signs, which a normalizer may leave out of offsets."""
    marks = _MARKS.match(text, end, max(end, limit))
    return marks.end() if marks else end


def inside_a_word(text: str, place: int) -> bool:
    return _INSIDE_A_WORD.match(text, place) is not None


def is_blank(text: str, start: int, end: int) -> bool:
    return _FIRST_VISIBLE.search(text, start, end) is None
