"""Fill-mask: candidate tokens for each mask in a text."""

import random
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from berth.errors import InvalidRequestError, clip
from berth.repository.manifest import Manifest
from berth.tasks import heads, margins
from berth.tasks.base import (
    Confidence,
    Count,
    Request,
    Task,
    Texts,
    Truncated,
    with_example,
)
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits, best_first, softmax
from berth.tasks.prepared import Encoded
from berth.tokenization import windows
from berth.tokenization.tensorizer import Tensorizer, TokenSequence
from berth.tokenization.tokenizer import Integers, Tokens

UNIVERSAL_MASK = "[MASK]"

# A run of spaced letters, or one character of a script that has no spaces.
_WORD = re.compile(r"[^\W\u3000-\u9fff]+|\w")


class FillMaskRequest(Request):
    model_config = with_example(inputs="The boat left the [MASK] at dawn.", top_k=3)

    inputs: Texts
    top_k: Count = Field(5, description="How many candidates to return for each mask.")
    targets: list[Annotated[str, Field(min_length=1, max_length=100)]] | None = Field(
        None,
        min_length=1,
        fail_fast=True,
        description="Consider only these words. Each must be one token of the model's vocabulary.",
    )

    @cached_property
    def target_ids(self) -> dict[bool, Integers]:
        """A cache of the targets' token ids, keyed by whether a space precedes the mask."""
        return {}


class Candidate(TypedDict):
    token: str
    token_id: int
    confidence: Confidence


class Mask(TypedDict):
    start: int
    end: int
    candidates: Annotated[list[Candidate], Field(description="Best first.")]


class Filled(TypedDict):
    text: Annotated[str, Field(description="The input with each mask's best candidate in place.")]
    masks: list[Mask]
    truncated: Truncated


class FillMask(Task[str, FillMaskRequest, Filled]):
    name = "fill_mask"
    head = heads.MASK
    has_margin = True
    route = "fill-mask"
    summary = "Fill the masks in texts"
    request_type = FillMaskRequest
    result_type = Filled

    def __init__(self, manifest: Manifest, tensorizer: Tensorizer) -> None:
        super().__init__(manifest, tensorizer)
        self._tokenizer = tensorizer.tokenizer
        self._mask_id = manifest.special_tokens.require_mask()
        self._mask_token = str(self._tokenizer.id_to_token(self._mask_id))
        self._any_mask = re.compile(f"{re.escape(UNIVERSAL_MASK)}|{re.escape(self._mask_token)}")
        self._piece_prefix = getattr(self._tokenizer.model, "continuing_subword_prefix", None) or ""
        # A model may have more outputs than its tokenizer has tokens.
        self._vocabulary_size: int = self._tokenizer.get_vocab_size()

    def check_options(self, request: FillMaskRequest, budget: RequestBudget) -> None:
        budget.check("top_k", request.top_k, "max_top_k")
        budget.check("targets", len(request.targets or ()), "max_top_k")

    def texts(self, item: str, request: FillMaskRequest) -> list[str]:
        return [item.replace(UNIVERSAL_MASK, self._mask_token)]

    def encode(self, item: str, request: FillMaskRequest, budget: RequestBudget) -> Encoded[Filled]:
        budget.check("masks", self._any_mask.subn("", item)[1], "max_masks")
        spans = [match.span() for match in self._any_mask.finditer(item)]
        if not spans:
            raise InvalidRequestError(f"the text has no mask. Write {UNIVERSAL_MASK} in it.")
        budget.reserve_candidates(len(spans) * request.top_k)
        rows, truncated = self._rows(item, budget)
        for row in rows:
            row.top_k = 0 if request.targets else request.top_k
        after_space = [item[start - 1 : start].isspace() for start, _ in spans]
        targets = {spaced: self._target_ids(request, spaced) for spaced in set(after_space)}

        def decode(outputs: Sequence[Logits]) -> Filled:
            per_mask = _per_mask(rows, outputs)
            masks = [
                Mask(
                    start=start,
                    end=end,
                    candidates=self._candidates(logits, targets[spaced], request.top_k),
                )
                for (start, end), spaced, logits in zip(spans, after_space, per_mask, strict=True)
            ]
            words = (self.as_text(mask["candidates"][0]["token"]) for mask in masks)
            text = self._any_mask.sub(lambda _: next(words), item)
            return Filled(text=text, masks=masks, truncated=truncated)

        def margin(outputs: Sequence[Logits]) -> float:
            return min(
                margins.lead(self._eligible(logits, targets[spaced]))
                for spaced, logits in zip(after_space, _per_mask(rows, outputs), strict=True)
            )

        return Encoded(rows, decode, margin)

    def with_mask(self, text: str) -> str:
        """`text`, with a mask in place of one word if it has none. The text seeds the choice."""
        if self._any_mask.search(text) or not (words := list(_WORD.finditer(text))):
            return text
        start, end = random.Random(ascii(text)).choice(words).span()
        return text[:start] + UNIVERSAL_MASK + text[end:]

    def _rows(self, text: str, budget: RequestBudget) -> tuple[list[TokenSequence], bool]:
        text = text.replace(UNIVERSAL_MASK, self._mask_token)
        tokens = budget.read(self.tensorizer, text)
        positions = self._mask_positions(text, tokens)
        rows, read = [], np.zeros(len(tokens), bool)
        for span, own in windows.around(positions, len(tokens), self.tensorizer.room(1)):
            row = self.tensorizer.join(tokens[span])
            row.mask_positions = row.positions[row.sources == 0][
                np.array(own) - span.start
            ].tolist()
            rows.append(row)
            read[span] = True
        return budget.take(rows), not read.all()

    def _mask_positions(self, text: str, tokens: Tokens) -> list[int]:
        """The token for each written mask. A normaliser may turn other text into masks as well."""
        positions = np.flatnonzero(tokens.ids == self._mask_id)
        starts, ends = tokens.offsets[positions].T
        found = []
        for match in self._any_mask.finditer(text):
            covering = positions[(starts < match.end()) & (ends > match.start())]
            if not len(covering):
                raise InvalidRequestError("this model reads a mask only with spaces around it")
            found.append(int(covering[0]))
        return found

    def _target_ids(self, request: FillMaskRequest, after_space: bool) -> Integers | None:
        if request.targets and after_space not in request.target_ids:
            ids = [self._target_id(target.strip(), after_space) for target in request.targets]
            request.target_ids[after_space] = np.unique(ids)
        return request.target_ids.get(after_space)

    def _target_id(self, word: str, after_space: bool) -> int:
        # Byte-level vocabularies hold a word twice: with the space before it, and without.
        ids = self.tensorizer.tokenize(f" {word}" if after_space else word).ids
        if word and len(ids) == 1 and ids[0] != self.manifest.special_tokens.unknown_id:
            return int(ids[0])
        if (exact := self._tokenizer.token_to_id(word)) is not None:
            return int(exact)
        raise InvalidRequestError(
            f"{clip(word)!r} is not one token in this model's vocabulary", field="targets"
        )

    def _eligible(self, logits: Logits, targets: Integers | None) -> Logits:
        return logits[: self._vocabulary_size] if targets is None else logits[targets]

    def _candidates(self, output: Logits, targets: Integers | None, top_k: int) -> list[Candidate]:
        return [
            Candidate(
                token=self._tokenizer.decode([token_id], skip_special_tokens=False).strip(),
                token_id=token_id,
                confidence=confidence,
            )
            for token_id, confidence in zip(*self._best(output, targets, top_k), strict=True)
        ]

    def _best(
        self, output: Logits, targets: Integers | None, top_k: int
    ) -> tuple[list[int], list[float]]:
        """The `top_k` best token ids and their probabilities."""
        if output.ndim == 2:  # The backend has chosen them: see `Session.run`.
            return output[0, :top_k].astype(int).tolist(), output[1, :top_k].tolist()
        ids = best_first(self._eligible(output, targets), top_k)
        if targets is not None:
            ids = targets[ids].tolist()
        return ids, softmax(output)[ids].tolist()

    def as_text(self, token: str) -> str:
        return token.removeprefix(self._piece_prefix) or token


def _per_mask(rows: Sequence[TokenSequence], outputs: Sequence[Logits]) -> Iterator[Logits]:
    for row, output in zip(rows, outputs, strict=True):
        yield from output[: len(row.mask_positions)]
