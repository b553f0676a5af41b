"""The tokenizer for an ONNX file: a whole one, or a bare WordPiece vocabulary."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers
from pydantic import BaseModel

from berth.errors import BerthError
from berth.exporter.json_files import read_json
from berth.exporter.saved_tokenizer import SavedTokenizer, read_tokenizer

_WHOLE, _VOCABULARY, _SETTINGS = "tokenizer.json", "vocab.txt", "tokenizer_config.json"
_BESIDE = (_SETTINGS, "special_tokens_map.json", "added_tokens.json")
# What a tokenizer.json with no config beside it calls its special tokens.
_USUAL_NAMES = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "mask_token": ("[MASK]", "<mask>"),
}


class _Settings(BaseModel):
    do_lower_case: bool | None = None
    tokenizer_class: str | None = None


def open_tokenizer(path: Path, casing: str | None) -> SavedTokenizer:
    """`path` is a folder, a tokenizer.json, or a vocabulary with a token on each line."""
    if path.is_dir() and not (path / _WHOLE).exists() and (path / _VOCABULARY).exists():
        path = path / _VOCABULARY
    if path.is_file() and path.suffix != ".json":
        return _from_vocabulary(path, casing)
    if casing:
        raise BerthError(f"--casing is for a bare vocabulary, and {path} is not one.")
    if path.is_dir() and not (path / _WHOLE).exists():
        if not any(path.glob("vocab.json")) and not any(path.glob("*.model")):
            raise BerthError(
                f"{path} has no tokenizer. Give --tokenizer a hub id, a folder or a vocab.txt."
            )
        return read_tokenizer(path)
    return _from_json(path / _WHOLE if path.is_dir() else path)


def _from_vocabulary(path: Path, casing: str | None) -> SavedTokenizer:
    settings = read_json(_Settings, path.with_name(_SETTINGS), absent="{}")
    lowercase = casing == "uncased" if casing else settings.do_lower_case
    if lowercase is None:
        raise BerthError(
            f"{path} does not say whether text is lowercased, and no {_SETTINGS} beside it has "
            "do_lower_case. Give --casing uncased or --casing cased."
        )
    content = path.read_bytes()
    if "\n▁".encode() in content and b"\n##" not in content:
        raise BerthError(
            f"{path} lists SentencePiece's pieces, which are not a tokenizer by themselves. "
            "Give --tokenizer a tokenizer.json."
        )
    # PaddleNLP names classes of its own, which are BERT's tokenizer.
    known = hasattr(transformers, settings.tokenizer_class or "")
    kind = transformers.AutoTokenizer if known else transformers.BertTokenizer
    saved = _read_alone(path, _VOCABULARY, kind, do_lower_case=lowercase)
    if saved.size > len(content.splitlines()) + _added_count(path):
        raise BerthError(
            f"{path} lacks special tokens such as [CLS] and [UNK]. "
            "Give a WordPiece vocabulary with one token on each line, and nothing else."
        )
    return saved


def _added_count(path: Path) -> int:
    return len(read_json(dict[str, int], path.with_name("added_tokens.json"), absent="{}"))


def _from_json(path: Path) -> SavedTokenizer:
    """As the file has it, with no model's class to add steps or tokens of its own."""
    named = {
        key: value
        for name in _BESIDE[:2]
        for key, value in read_json(dict[str, object], path.with_name(name), absent="{}").items()
    }
    added = {token.content for token in read_json(_Whole, path).added_tokens}
    usual = {
        role: name
        for role, names in _USUAL_NAMES.items()
        for name in names
        if name in added and not named.get(role)
    }
    return _read_alone(path, _WHOLE, transformers.TokenizersBackend, **usual)


class _AddedToken(BaseModel):
    content: str


class _Whole(BaseModel):
    added_tokens: list[_AddedToken]


def _read_alone(path: Path, name: str, kind: object, **settings: object) -> SavedTokenizer:
    """transformers reads folders, and would prefer other files that lie in this one."""
    with TemporaryDirectory(prefix="berth-") as scratch:
        shutil.copy(path, Path(scratch, name))
        for other in filter(Path.exists, map(path.with_name, _BESIDE)):
            shutil.copy(other, scratch)
        try:
            return read_tokenizer(Path(scratch), kind, **settings)
        except BerthError as error:
            raise BerthError(str(error).replace(scratch, str(path))) from error
