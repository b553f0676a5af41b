"""How any model's tokenizer reads a text. The model does not run."""

from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from tokenizers import Tokenizer
from typing_extensions import TypedDict

from berth.tasks.base import ANY_TASK, Task, Texts, with_example
from berth.tasks.limits import RequestBudget
from berth.tasks.prepared import Encoded
from berth.tasks.prompts import PromptedRequest
from berth.tokenization.spans import whole_words
from berth.tokenization.tensorizer import SPECIAL, TokenSequence
from berth.tokenization.tokenizer import Integers

_JSON_BYTES_PER_TOKEN = 70
_JSON_BYTES_PER_WORD = 40
_TOKENS_AT_A_TIME = 1024


class TokenizeRequest(PromptedRequest):
    model_config = with_example(inputs="Thanks Maria🙏")

    inputs: Texts
    tokenize: Literal[True] | None = Field(
        None, description="Give each text's tokens in place of the model's answer."
    )
    add_special_tokens: bool = Field(
        True, description="Include special tokens, such as [CLS] and [SEP]."
    )


class Token(TypedDict):
    token: Annotated[str, Field(description="The token, as the vocabulary spells it.")]
    token_id: int
    start: Annotated[
        int, Field(description="`start` and `end` are 0 for special and prompt tokens.")
    ]
    end: int
    special: Annotated[bool, Field(description="Whether the tokenizer put it around the text.")]


class Word(TypedDict):
    text: str
    start: int
    end: int


class _Summary(TypedDict):
    length: Annotated[int, Field(description="How many `tokens` there are.")]
    max_length: Annotated[int, Field(description="The most tokens that the model reads at once.")]
    unknown: Annotated[list[Word], Field(description="The words that hold an unknown token.")]
    truncated: Annotated[bool, Field(description="Always false: this route never truncates.")]


class Tokenized(_Summary):
    tokens: list[Token]


class TokenList:
    """A lazy list of `Token`s.

    Made all at once, they would take five times the size of their JSON.
    """

    def __init__(self, row: TokenSequence, tokenizer: Tokenizer) -> None:
        self._row, self._tokenizer = row, tokenizer

    def __iter__(self) -> Iterator[Token]:
        row = self._row
        for first in range(0, len(row), _TOKENS_AT_A_TIME):
            part = slice(first, first + _TOKENS_AT_A_TIME)
            columns = (column[part].tolist() for column in (row.ids, row.offsets, row.sources))
            for token_id, (start, end), source in zip(*columns, strict=True):
                token, special = self._tokenizer.id_to_token(token_id) or "", source == SPECIAL
                yield Token(token=token, token_id=token_id, start=start, end=end, special=special)


class Unwritten(_Summary):
    """The internal form of `Tokenized`, until a transport serializes it."""

    tokens: TokenList


class Tokenize(Task[str, TokenizeRequest, Unwritten]):
    name = "tokenize"
    runs_on = ANY_TASK
    chosen_by = "tokenize"
    runs_model = False
    route = "tokenize"
    summary = "Show how a model's tokenizer reads texts"
    request_type = TokenizeRequest
    result_type = Tokenized

    def check_options(self, request: TokenizeRequest, budget: RequestBudget) -> None:
        request.check_prompt(self.manifest)

    def characters(self, item: str, request: TokenizeRequest) -> int:
        return super().characters(item, request) + len(self._prompt(request))

    def texts(self, item: str, request: TokenizeRequest) -> list[str]:
        return [self._prompt(request) + item]

    def encode(
        self, item: str, request: TokenizeRequest, budget: RequestBudget
    ) -> Encoded[Unwritten]:
        tensorizer, prompt = self.tensorizer, self._prompt(request)
        if self.manifest.tokenizing.chat:
            tensorizer, prompt = tensorizer.with_prompt(prompt)
        row = tensorizer.join(tokens := budget.read(tensorizer, prompt + item))
        # Use `tokens`, since for model2vec `row` has lost its unknown tokens.
        is_unknown = tokens.ids == self.manifest.special_tokens.unknown_id
        unknown = np.maximum(tokens.offsets[is_unknown] - len(prompt), 0)
        kept = slice(None) if request.add_special_tokens else row.sources != SPECIAL
        offsets = np.maximum(row.offsets[kept] - len(prompt), 0)
        [row] = budget.take(
            [TokenSequence(row.ids[kept], row.token_type_ids[kept], offsets, row.sources[kept])]
        )
        result = Unwritten(
            length=len(row),
            max_length=tensorizer.max_length,
            unknown=self._unknown_words(item, unknown, budget),
            tokens=TokenList(row, tensorizer.tokenizer),
            truncated=False,
        )
        budget.reserve_reply(self.reply_bytes(result))
        return Encoded([], lambda _: result)

    def reply_bytes(self, result: Unwritten) -> int:
        words = sum(_JSON_BYTES_PER_WORD + len(word["text"]) for word in result["unknown"])
        return _JSON_BYTES_PER_TOKEN * result["length"] + words

    def plain(self, result: Unwritten) -> object:
        return {**result, "tokens": list(result["tokens"])}

    def _prompt(self, request: TokenizeRequest) -> str:
        """The text to put before each input. A cross-encoder's prompt is in the tensorizer."""
        if request.prompt is not None:
            return request.prompt
        return self.tensorizer.prompt + request.prompt_for(self.manifest)

    def _unknown_words(self, text: str, offsets: Integers, budget: RequestBudget) -> list[Word]:
        """The words around the unknown tokens that have these `offsets`."""
        if (unknown_id := self.manifest.special_tokens.unknown_id) is None:
            return []
        typed = self.tensorizer.tokenizer.id_to_token(unknown_id)
        spans: list[tuple[int, int]] = []
        for first, last in offsets:
            if first == last or text[first:last].strip() == typed:
                continue
            start, end = whole_words(text, int(first), int(last))
            if start == end:  # It is invisible.
                start, end = int(first), int(last)
            if spans and start < spans[-1][1]:  # Another in the same word.
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                budget.reserve_candidates(1)
                spans.append((start, end))
        return [Word(text=text[start:end], start=start, end=end) for start, end in spans]
