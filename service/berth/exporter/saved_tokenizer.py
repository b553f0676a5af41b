"""A tokenizer as transformers reads it, in the form that serving needs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer
from transformers.tokenization_utils_base import LARGE_INTEGER

from berth.errors import BerthError, first_line
from berth.repository.manifest import SpecialTokens
from berth.text.tokenizer import parse_tokenizer


@dataclass(frozen=True)
class SavedTokenizer:
    tokenizer: Tokenizer
    special_tokens: SpecialTokens
    size: int
    """One more than the highest id."""
    gives_segments: bool
    max_length: int | None


def read_tokenizer(
    folder: Path, kind: Any = transformers.AutoTokenizer, **settings: Any
) -> SavedTokenizer:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        saved = kind.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, **settings
        )
    except Exception as error:
        raise BerthError(
            f"the tokenizer in {folder} cannot be read: {first_line(error)}"
        ) from error
    if not hasattr(saved, "backend_tokenizer"):
        raise BerthError(
            f"{type(saved).__name__} runs only in Python, and Berth needs a tokenizer "
            "that can be saved as tokenizer.json."
        )
    vocabulary = saved.get_vocab()
    # Given no files, transformers makes a tokenizer that knows only its special tokens.
    if not vocabulary.keys() - {*saved.all_special_tokens, *saved.get_added_vocab(), "▁"}:
        raise BerthError(f"{folder} has no tokenizer. Call tokenizer.save_pretrained on it.")
    if saved.pad_token_id is None:
        raise BerthError("the tokenizer has no pad token. Set pad_token and save it again.")
    return SavedTokenizer(
        tokenizer=parse_tokenizer(saved.backend_tokenizer.to_str()),
        special_tokens=SpecialTokens(
            pad_id=saved.pad_token_id, unknown_id=saved.unk_token_id, mask_id=saved.mask_token_id
        ),
        size=max(vocabulary.values()) + 1,
        gives_segments="token_type_ids" in saved.model_input_names,
        max_length=int(saved.model_max_length) if saved.model_max_length < LARGE_INTEGER else None,
    )
