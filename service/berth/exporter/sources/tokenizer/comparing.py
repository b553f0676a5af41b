"""Compares the token ids from two ways of loading the same tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sentencepiece

from berth.errors import BerthError, clip
from berth.exporter.sources.tokenizer.samples import ORDINARY_TEXT, short_texts

_FAILED = ["(an error)"]


@dataclass(frozen=True)
class Reading:
    text: str
    ids: list[int]
    tokens: list[str]

    def __str__(self) -> str:
        return repr(clip(" ".join(self.tokens), 150))


def read_samples(tokenizer: Any, separator: str | None) -> list[Reading]:
    """Tokenizes the sample texts with `tokenizer`, a transformers tokenizer."""

    def read(text: str, pair: str | None) -> Reading:
        shown = text if pair is None else f"{text} | {pair}"
        try:
            encoded = tokenizer(text, pair)
        except Exception:  # As WordPiece does, when built with the wrong unknown token.
            return Reading(shown, [], _FAILED)
        return Reading(shown, encoded.input_ids, encoded.tokens())

    return [read(*texts) for texts in short_texts(separator)]


def first_difference(ours: list[Reading], theirs: list[Reading]) -> tuple[Reading, Reading] | None:
    return next(((a, b) for a, b in zip(ours, theirs, strict=True) if a.ids != b.ids), None)


def check_against_sentencepiece(tokenizer: Any, path: Path) -> None:
    """Checks that `tokenizer` splits text as the SentencePiece model at `path` does.

    It uses plain texts, which no tokenizer class normalizes in a way of its own.
    """
    plain, wide = ORDINARY_TEXT.lower(), "\uff4b\uff45\uff59"  # "key", in full-width letters.
    original = sentencepiece.SentencePieceProcessor(model_file=str(path))
    for text in (plain, wide):
        if tokenizer.tokenize(text) != original.encode(text, out_type=str):
            raise BerthError(
                f"transformers 5 reads {path.name} differently from SentencePiece. Load the "
                "tokenizer with transformers 4 and save it, which writes a tokenizer.json."
            )
