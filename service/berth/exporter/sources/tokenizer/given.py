"""The tokenizer that --tokenizer names: a whole one, or a bare WordPiece vocabulary."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from pydantic import BaseModel
from tokenizers.models import WordPiece

from berth.errors import BerthError, clip
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.layout import (
    CONFIG,
    TOKENIZER,
    TOKENIZER_SETTINGS,
    VOCABULARY,
    check_has_tokenizer,
)
from berth.exporter.sources.tokenizer.reading import read_tokenizer
from berth.exporter.sources.tokenizer.samples import misread_text
from berth.exporter.sources.tokenizer.saved import SavedTokenizer

MOST_SPARE_TOKENS = 128
"""An embedding table is often rounded up to a multiple of this."""

_BESIDE = (TOKENIZER_SETTINGS, "special_tokens_map.json", "added_tokens.json")


class _Settings(BaseModel):
    do_lower_case: bool | None = None
    tokenizer_class: str | None = None


def open_tokenizer(path: Path, casing: str | None, config: Any = None) -> SavedTokenizer:
    """Loads a tokenizer from a folder, a tokenizer.json, or a vocabulary with a token per line.

    `config` is the model's config, if the model is a checkpoint.
    """
    if path.is_dir() and not (path / TOKENIZER).exists() and (path / VOCABULARY).exists():
        path = path / VOCABULARY
    if path.is_file() and path.suffix != ".json":
        return _from_vocabulary(path, casing, config)
    if casing:
        raise BerthError(f"--casing is for a bare vocabulary, and {path} is not one.")
    folder = path if path.is_dir() else path.parent
    # If nothing names a tokenizer class, load tokenizer.json with the generic class.
    names_class = read_json(_Settings, folder / TOKENIZER_SETTINGS, absent="{}").tokenizer_class
    has_class = config is not None or names_class or (path.is_dir() and (path / CONFIG).exists())
    kind = transformers.AutoTokenizer if has_class else transformers.TokenizersBackend
    if path.is_file():
        return _read_alone(path, TOKENIZER, config, kind)
    check_has_tokenizer(path)
    return read_tokenizer(path, config, kind)


def check_borrowed(saved: SavedTokenizer, path: Path, home: Path, *, embeds_more: bool) -> None:
    """Refuse a tokenizer at `path` that looks like another model's, unless it lies in `home`.

    `embeds_more` is whether the model has over `MOST_SPARE_TOKENS` tokens that `saved` lacks.
    """
    if home.samefile(path if path.is_dir() else path.parent):
        return
    fix = (
        "Check --tokenizer and --casing. If the model was trained with this tokenizer, "
        "put its files in the model's own folder, and export that."
    )
    if embeds_more:
        raise BerthError(
            f"the tokenizer has {saved.size} tokens, and the model embeds many more. {fix}"
        )
    if path.suffix == ".json" or (path / TOKENIZER).exists():
        return  # A tokenizer.json is complete, and some models do read letter by letter.
    tokenizer = saved.reference.backend_tokenizer
    if text := misread_text(tokenizer, saved.special_tokens.unknown_id):
        tokens = clip(" ".join(tokenizer.encode(text).tokens), 150)
        raise BerthError(
            "the tokenizer reads ordinary text mostly as unknown tokens or single letters: "
            f"{text!r} becomes {tokens!r}. {fix}"
        )


def _from_vocabulary(path: Path, casing: str | None, config: Any) -> SavedTokenizer:
    settings = read_json(_Settings, path.with_name(TOKENIZER_SETTINGS), absent="{}")
    lowercase = casing == "uncased" if casing else settings.do_lower_case
    if lowercase is None:
        raise BerthError(
            f"{path} does not say whether text is lowercased, and no {TOKENIZER_SETTINGS} beside "
            "it has do_lower_case. Give --casing uncased or --casing cased."
        )
    content = path.read_bytes()
    if "\n▁".encode() in content and b"\n##" not in content:
        raise BerthError(
            f"{path} lists SentencePiece's pieces, which are not a tokenizer by themselves. "
            "Give --tokenizer a tokenizer.json."
        )
    # PaddleNLP names classes of its own, which are BERT's tokenizer.
    known = hasattr(transformers, settings.tokenizer_class or "")
    usual = transformers.TOKENIZER_MAPPING.get(type(config), None)
    known |= getattr(usual, "model", None) is WordPiece and not settings.tokenizer_class
    kind = transformers.AutoTokenizer if known else transformers.BertTokenizer
    saved = _read_alone(path, VOCABULARY, config, kind, do_lower_case=lowercase)
    if saved.size > len(content.splitlines()) + _added_count(path):
        raise BerthError(
            f"{path} lacks special tokens such as [CLS] and [UNK]. "
            "Give a WordPiece vocabulary with one token on each line, and nothing else."
        )
    return saved


def _added_count(path: Path) -> int:
    return len(read_json(dict[str, int], path.with_name("added_tokens.json"), absent="{}"))


def _read_alone(
    path: Path, name: str, config: Any, kind: object, **settings: object
) -> SavedTokenizer:
    """Loads the file from a temporary folder, since transformers may prefer its neighbours."""
    with TemporaryDirectory(prefix="berth-") as scratch:
        shutil.copy(path, Path(scratch, name))
        for other in filter(Path.exists, map(path.with_name, _BESIDE)):
            shutil.copy(other, scratch)
        try:
            return read_tokenizer(Path(scratch), config, kind, **settings)
        except BerthError as error:
            raise BerthError(str(error).replace(scratch, str(path))) from error
