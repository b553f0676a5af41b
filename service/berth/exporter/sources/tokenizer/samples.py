"""The sample texts on which tokenizers are compared, and a test for a mismatched vocabulary."""

from collections.abc import Iterator
from itertools import cycle, islice

import regex
from tokenizers import Tokenizer

Texts = tuple[str, str | None]

# Everyday words, which any vocabulary for the script should hold.
_ORDINARY = {
    "Latin": "The ferry left at dawn, and nobody on the quay was sorry to see it go.",
    "Cyrillic": "Сегодня мы были дома, потому что весь день шёл дождь.",
    "Greek": "Σήμερα είμαστε στο σπίτι, γιατί βρέχει όλη την ημέρα.",
    "Arabic": "نحن اليوم في البيت لأن الطقس كان غير جميل.",
    "Hebrew": "היום אנחנו בבית, כי ירד גשם כל היום.",
    "Devanagari": "आज हम घर पर हैं, क्योंकि बहुत बारिश हो रही है।",
    "Thai": "วันนี้เราอยู่ที่บ้าน เพราะฝนตกทั้งวัน",
    "Hangul": "오늘은 비가 와서 우리는 집에 있습니다.",
    "Han": "今天下大雨，我在家中看小山上的花。",  # noqa: RUF001
    "Hiragana": "きょうは あめが ふるので、うちに います。",
}
ORDINARY_TEXT = _ORDINARY["Latin"]
# In these, one character is a syllable or a word, and so an ordinary token.
_SYLLABIC = {"Hangul", "Han", "Hiragana"}
_AWKWARD = "Très BIEN, Größe e\u0301 \ufb01n: it's 3.14\u00a0km\n(\U0001f44d) a_b@c.org"
_VOCABULARY_LOOKS = 2000
_LETTER = regex.compile(r"\p{L}")


def short_texts(separator: str | None) -> Iterator[Texts]:
    """Yields short texts and pairs.

    One has `separator`, a special token, as a user might type it.
    """
    yield from ((text, None) for text in (*_ORDINARY.values(), _AWKWARD))
    yield f"Under the mat {separator or ''} is a key.", None
    yield "Where is the key?", "The key is under the mat, beside 3 old boots."
    yield _ORDINARY["Han"], _ORDINARY["Cyrillic"]


def long_texts(max_length: int) -> Iterator[Texts]:
    """Yields inputs over `max_length`.

    Their words are numbered, to show which end was truncated.
    """

    def counted(count: int) -> str:
        words = islice(cycle(ORDINARY_TEXT.split()), count)
        return " ".join(f"{word} {number}" for number, word in enumerate(words))

    long, shorter = counted(max_length // 2 + 3), counted(max_length // 3)
    yield from ((long, None), ("Where is the key?", long), (long, shorter))


def misread_text(tokenizer: Tokenizer, unknown_id: int | None) -> str | None:
    """Returns an ordinary text that the tokenizer misreads, or None.

    The text is in the vocabulary's main script. It is misread if it becomes mostly unknown tokens
    or single letters.
    """
    size = tokenizer.get_vocab_size()
    ids = range(0, size, max(1, size // _VOCABULARY_LOOKS))
    pieces = "\n".join(tokenizer.decode_batch([[token] for token in ids]))
    script = max(_ORDINARY, key=lambda name: len(regex.findall(rf"\p{{{name}}}+", pieces)))
    text, shortest = _ORDINARY[script], 1 if script in _SYLLABIC else 2
    encoding = tokenizer.encode(text, add_special_tokens=False)
    spans = {
        (start, end)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        if token != unknown_id and len(text[start:end].strip()) >= shortest
    }
    read = sum(len(_LETTER.findall(text[start:end])) for start, end in spans)
    return text if 2 * read < len(_LETTER.findall(text)) else None
