"""Checks that Berth tokenizes raw texts exactly as transformers does."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from pathlib import Path
from typing import get_args

import numpy as np

from berth.backends.base import Feeds
from berth.engine.model import load_tensorizer
from berth.errors import BerthError, clip, first_line
from berth.exporter.converters.base import ModelInfo
from berth.exporter.options import SHORTEST_LIMIT
from berth.exporter.sources.chat import Chat
from berth.exporter.sources.tokenizer.samples import Texts, long_texts, misread_text, short_texts
from berth.repository.layout import TOKENIZER_FILE
from berth.repository.manifest import Check, Manifest
from berth.tasks import TASKS, AnyTask
from berth.tasks.late_interaction import InputType, SideReader
from berth.tasks.limits import NO_LIMITS, RequestBudget
from berth.tasks.windowing import LongTextRequest
from berth.tokenization.tensorizer import Tensorizer, TokenSequence, pack

logger = logging.getLogger(__name__)


class TextReference:
    """Turns raw text into a model's inputs, with transformers' own pairing and truncation."""

    def __init__(self, info: ModelInfo, manifest: Manifest) -> None:
        self.saved, self.manifest, self._lowercase = (
            info.tokenizer,
            manifest,
            info.config.lowercase,
        )
        self._chat, self._prompt = info.config.chat, info.config.cross_encoder.prompt

    def short_inputs(self) -> Iterator[Texts]:
        # Lowercasing the text beforehand would change a typed special token too.
        return self._of_the_task(
            short_texts(None if self._lowercase else self.saved.reference.sep_token)
        )

    def long_inputs(self) -> Iterator[Texts]:
        return self._of_the_task(long_texts(self.manifest.limits.max_length))

    def feeds(self, text: str, pair: str | None, masks: Sequence[int] = ()) -> Feeds:
        """Returns the model's inputs for a text or pair. `masks` are the positions to mask."""
        manifest = self.manifest
        encoded = self._in_chat(self._chat, text, pair) if self._chat else self._plain(text, pair)
        if (dropped := manifest.tokenizing.dropped_id) is not None:
            encoded = {"input_ids": [own for own in encoded["input_ids"] if own != dropped]}
        if not encoded["input_ids"]:
            encoded = {"input_ids": [manifest.special_tokens.pad_id]}
        count = len(encoded["input_ids"])
        encoded = {"attention_mask": [1] * count, "token_type_ids": [0] * count} | encoded
        names = [spec.name for spec in manifest.inputs if spec.name in encoded]
        feeds = {name: np.array([encoded[name]], np.int64) for name in names}
        if masks:
            if manifest.spans:
                feeds["token_type_ids"][0, 2:] = 1
            else:
                feeds["input_ids"][0, masks] = manifest.special_tokens.require_mask()
            feeds["mask_positions"] = np.array([masks], np.int64)
        return feeds

    def side_feeds(self, text: str, input_type: InputType) -> Feeds:
        """A multi-vector model's inputs, as sentence-transformers makes them."""
        manifest, is_query = self.manifest, input_type == "query"
        settings = manifest.late_interaction
        assert settings
        expansion = settings.expansion if is_query else None
        length = (settings.query if is_query else settings.document).length
        text = manifest.all_prompts[input_type] + (text.lower() if self._lowercase else text)
        ids = self.saved.reference.encode(
            text, truncation=True, max_length=min(length, manifest.limits.max_length)
        ) or [manifest.special_tokens.pad_id]
        types = [0] * len(ids)
        if expansion:
            types += [int(not expansion.attended)] * (expansion.length - len(ids))
            ids += [expansion.token_id] * (expansion.length - len(ids))
        values = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": types}
        return {spec.name: np.array([values[spec.name]], np.int64) for spec in manifest.inputs}

    def _plain(self, text: str, pair: str | None) -> dict[str, list[int]]:
        texts = [part for part in (self._prompt + text, pair) if part is not None]
        encoded = self.saved.reference(
            *(part.lower() if self._lowercase else part for part in texts),
            truncation=True,
            max_length=self.manifest.limits.max_length,
            return_token_type_ids=True,
        )
        return dict(encoded)

    def _in_chat(self, chat: Chat, text: str, pair: str | None) -> dict[str, list[int]]:
        """Tokenizes with the chat template, and truncates as sentence-transformers does.

        Truncation cuts the end of the sequence, and then restores the template's closing tokens.
        """

        def ids_of(text: str, pair: str | None) -> list[int]:
            rendered = chat.render(self.saved.reference, text, pair, self._prompt)
            rendered = rendered.lower() if self._lowercase else rendered
            return list(self.saved.reference.encode(rendered, add_special_tokens=False))

        ids, limit = ids_of(text, pair), self.manifest.limits.max_length
        backwards = zip(ids_of("0", "0")[::-1], ids_of("1 2", "1 2")[::-1], strict=False)
        ending = [a for a, _ in takewhile(lambda both: both[0] == both[1], backwards)][::-1]
        return {"input_ids": ids if len(ids) <= limit else [*ids[: limit - len(ending)], *ending]}

    def _of_the_task(self, inputs: Iterator[Texts]) -> Iterator[Texts]:
        if self._chat and self._chat.is_pair:  # Keep the query short, or the document is cut off.
            return (("Where?", pair or text) for text, pair in inputs)
        takes_pairs = len(TASKS[self.manifest.task].fields) > 1
        return (texts for texts in inputs if takes_pairs or texts[1] is None)


def add_tokenizer(folder: Path, manifest: Manifest, info: ModelInfo) -> AnyTask:
    """Writes the tokenizer to `folder`, checks it, and records the check in `manifest`.

    Returns the task as a server would build it.
    """
    tokenizer = info.tokenizer.for_task(manifest.task, lowercase=info.config.lowercase)
    (folder / TOKENIZER_FILE).write_text(tokenizer.to_str(), encoding="utf-8")
    tensorizer = load_tensorizer(folder, manifest)
    if manifest.tokenizing.chat:
        _check_chat(tensorizer, manifest)
    manifest.checks.append(_check(tensorizer, TextReference(info, manifest)))
    return info.config.task(manifest, tensorizer)


def _check_chat(tensorizer: Tensorizer, manifest: Manifest) -> None:
    if (room := tensorizer.room(2)) < SHORTEST_LIMIT:
        least = tensorizer.max_length - room + SHORTEST_LIMIT
        raise BerthError(f"with its chat template, the model needs --max-length {least} or more.")
    for prompt in manifest.all_prompts.values():
        tensorizer.with_prompt(prompt)


def _check(tensorizer: Tensorizer, reference: TextReference) -> Check:
    inputs = list(chain(reference.short_inputs(), reference.long_inputs()))
    for text, pair in inputs:
        try:
            _compare(tensorizer, reference, text, pair)
        except Exception as error:
            raise BerthError(
                f"the tokenizer check failed on {clip(text)!r}, so nothing was published: "
                f"{first_line(error)}"
            ) from error
    saved = reference.saved
    if misread := misread_text(tensorizer.tokenizer, saved.special_tokens.unknown_id):
        logger.warning(
            "The tokenizer reads ordinary text mostly as unknown tokens or single letters: %r "
            "becomes %r. If the model was trained with another tokenizer, give that as "
            "--tokenizer.",
            misread,
            clip(" ".join(tensorizer.tokenizer.encode(misread).tokens), 150),
        )
    return Check(
        name="tokenizer",
        measured={
            "inputs": len(inputs),
            "reads_ordinary_text": misread is None,
            "transformers_rebuilds_alike": saved.rebuilds_alike,
        },
    )


def _compare(tensorizer: Tensorizer, reference: TextReference, text: str, pair: str | None) -> None:
    compared = [(tensorizer.encode(text, pair), reference.feeds(text, pair))]
    for side, row in side_rows(reference.manifest, tensorizer, text).items():
        compared.append((row, reference.side_feeds(text, side)))
    for row, feeds in compared:
        ours = tensorizer.tensorize(pack([row]))
        for name, theirs in feeds.items():
            if not np.array_equal(ours[name], theirs):
                raise BerthError(f"Berth's {name} differ from transformers'")


def side_rows(
    manifest: Manifest, tensorizer: Tensorizer, text: str
) -> dict[InputType, TokenSequence]:
    """`text` as a multi-vector model's query and as its document. Empty for any other model."""
    if not manifest.late_interaction:
        return {}
    request = LongTextRequest.model_construct(inputs=[], overflow="truncate")
    budget = RequestBudget(NO_LIMITS)
    return {
        side: SideReader(manifest, side).read(tensorizer, text, request, budget).rows[0]
        for side in get_args(InputType)
    }
