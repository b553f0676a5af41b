"""A model's tokenizer, in the forms that serving, export's checks and training need."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer, normalizers
from transformers.tokenization_utils_base import LARGE_INTEGER

from berth.errors import BerthError
from berth.exporter.sources.chat import Chat
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.layout import TOKENIZER_SETTINGS
from berth.repository.manifest import SpecialTokens, Tokenizing
from berth.tasks import TASKS, heads
from berth.tokenization.tokenizer import parse_tokenizer

SEGMENTS = "token_type_ids"


@dataclass(frozen=True)
class SavedTokenizer:
    reference: Any
    """A tokenizer of transformers that gives the model's ids, with none of serving's code."""
    rebuilds_alike: bool
    """Whether transformers' own choice of class gives those ids too."""
    class_name: str
    special_tokens: SpecialTokens
    size: int
    """One more than the highest id."""
    max_length: int | None
    dropped_id: int | None = None
    """As in the manifest's `Tokenizing`."""

    @classmethod
    def of(cls, reference: Any, class_name: str, *, rebuilds_alike: bool) -> Self:
        if reference.pad_token_id is None:  # Llama's and Mistral's have none. Any token will do.
            reference.pad_token = reference.eos_token
        if reference.pad_token_id is None:
            raise BerthError("the tokenizer has no pad token. Set pad_token and save it again.")
        limit = reference.model_max_length
        if not isinstance(limit, int | float):
            raise BerthError(f"model_max_length in {TOKENIZER_SETTINGS} is not a number.")
        return cls(
            reference=reference,
            rebuilds_alike=rebuilds_alike,
            class_name=class_name,
            special_tokens=SpecialTokens(
                pad_id=reference.pad_token_id,
                unknown_id=reference.unk_token_id,
                mask_id=reference.mask_token_id,
            ),
            size=max(reference.get_vocab().values()) + 1,
            max_length=int(limit) if 0 < limit < LARGE_INTEGER else None,
        )

    def within(self, vocab_size: int) -> Self:
        """Drops the special tokens beyond `vocab_size`, if no sequence needs them.

        Gemma 3's text models keep a token for images. Typed in a text, it is then plain text.
        """
        added, ids = self.reference.added_tokens_decoder, self.reference.get_vocab().values()
        spare = {index for index in ids if index >= vocab_size}
        needed = {*self.reference("a", "a").input_ids, *self.special_tokens.model_dump().values()}
        are_special = all(index in added and added[index].special for index in spare)
        return (
            replace(self, size=vocab_size) if spare and are_special and not spare & needed else self
        )

    def tokenizing(self, prompt: str = "", chat: Chat | None = None) -> Tokenizing:
        if chat:  # The prompt is then a system message.
            return Tokenizing(
                split_special_tokens=bool(self.reference.split_special_tokens),
                chat=chat.parts(self.reference, prompt),
                prompted_chat=None if chat.is_pair else chat.prompted_parts(self.reference),
            )
        return Tokenizing(
            truncation_side=self.reference.truncation_side,
            split_special_tokens=bool(self.reference.split_special_tokens),
            prompt=prompt,
            dropped_id=self.dropped_id,
        )

    def for_task(self, task: str, *, lowercase: bool = False) -> Tokenizer:
        content = json.loads(self.reference.backend_tokenizer.to_str())
        content["added_tokens"] = [t for t in content["added_tokens"] if t["id"] < self.size]
        if TASKS[task].head is heads.MASK and self.reference.split_special_tokens:
            for token in content["added_tokens"]:  # A typed mask must stay one token.
                token["special"] &= token["id"] != self.special_tokens.mask_id
        tokenizer = parse_tokenizer(json.dumps(content))
        if tokenizer.id_to_token(self.size):
            raise BerthError("the tokenizer has more tokens than the model embeds.")
        if lowercase:
            later = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
        return tokenizer

    def marks_token_types(self, *, pairs: bool) -> bool:
        """Whether any token of a text, or of a pair, is outside segment 0."""
        encoded = self.reference("a", "a" if pairs else None, return_token_type_ids=True)
        return any(encoded[SEGMENTS])

    def save(self, folder: Path, *, segments: bool) -> None:
        """Saves the tokenizer to `folder`, so that transformers gives the same ids from it."""
        self.reference.save_pretrained(folder)
        path = folder / TOKENIZER_SETTINGS
        # transformers 4 knows the generic class only by its earlier name.
        keeps_class = self.rebuilds_alike and self.class_name != "TokenizersBackend"
        settings = read_json(dict[str, Any], path) | {
            "tokenizer_class": self.class_name if keeps_class else "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", *[SEGMENTS] * segments, "attention_mask"],
        }
        path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
