"""A chat template, as sentence-transformers applies it to a text or to a query and a document.

transformers renders the Jinja in its sandbox, here at export. A version stores only plain text.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from berth.errors import BerthError, first_line

Parts = list[str | tuple[int, bool]]

# From Qwen3-Reranker's model card. Its first releases were saved with Qwen3's ordinary template.
_QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n{{ '' }}"
)
# Private-use characters stand for the inputs. The spaces show whether the template trims them.
_MARKS = "\ue000\ue001"
_SLOT = re.compile(f"(\t[{_MARKS}]\t|[{_MARKS}])")
# If a template has one of these, sentence-transformers gives it content as a list of typed parts.
_STRUCTURED = ("content[0]", ".type", "'type'", '"type"', "message.content[")


@dataclass(frozen=True)
class Chat:
    is_pair: bool
    format: str = "auto"
    arguments: dict[str, Any] = field(default_factory=dict)
    """For `apply_chat_template`."""

    def render(self, tokenizer: Any, text: str, pair: str | None = None, prompt: str = "") -> str:
        """Renders the inputs with the chat template of `tokenizer`, a transformers tokenizer."""
        roles = {"query": text, "document": pair or ""} if self.is_pair else {"user": text}
        template = self.arguments.get("chat_template") or tokenizer.chat_template
        if not template:
            raise BerthError(
                "modality_config has `message`, but the tokenizer has no chat template."
            )
        is_flat = self.format == "flat" or (
            self.format == "auto" and not any(sign in str(template) for sign in _STRUCTURED)
        )
        messages = [
            {"role": role, "content": own if is_flat else [{"type": "text", "text": own}]}
            for role, own in (({"system": prompt} if prompt else {}) | roles).items()
        ]
        try:
            return str(tokenizer.apply_chat_template(messages, tokenize=False, **self.arguments))
        except Exception as error:
            raise BerthError(f"the chat template fails: {first_line(error)}") from error

    def parts(self, tokenizer: Any, prompt: str = "") -> Parts:
        """The template with `prompt` in it, and a slot for each input."""
        texts = [f"\t{mark}\t" for mark in _MARKS[: 1 + self.is_pair]]
        rendered = self.render(tokenizer, texts[0], texts[-1], prompt)
        for task in ("query", "document"):
            told = Chat(self.is_pair, self.format, self.arguments | {"task": task})
            if told.render(tokenizer, texts[0], texts[-1], prompt) != rendered:
                raise BerthError("the chat template depends on `task`, which is not supported.")
        if parts := _split(rendered, len(texts)):
            return parts
        wanted = "a message of role query, and one of role document," if self.is_pair else "a text"
        raise BerthError(f"the chat template does not render {wanted} exactly once.")

    def prompted_parts(self, tokenizer: Any) -> Parts | None:
        """Like `parts` for one text, with slot 1 for the prompt.

        Returns None if the template takes no system message.
        """
        text, prompt = (f"\t{mark}\t" for mark in _MARKS)
        try:
            return _split(self.render(tokenizer, text, prompt=prompt), 2)
        except BerthError:
            return None

    def takes(self, tokenizer: Any) -> bool:
        """Whether the tokenizer has a template that shows each input."""
        try:
            self.parts(tokenizer)
        except BerthError:
            return False
        return True


def for_pairs(chat: Chat, model_type: str, tokenizer: Any) -> Chat:
    """Returns `chat`, or Qwen3-Reranker's template if a Qwen3's own cannot render a pair."""
    if (
        model_type == "qwen3"
        and "<|im_start|>" in tokenizer.get_vocab()
        and not chat.takes(tokenizer)
    ):
        return Chat(is_pair=True, arguments={"chat_template": _QWEN3_RERANKER})
    return chat


def _split(rendered: str, count: int) -> Parts | None:
    """Splits a rendered template into text and slots.

    Returns None unless each of the `count` slots appears once, and there is some text too.
    """
    pieces = _SLOT.split(rendered)
    slots = [(_MARKS.index(piece.strip()), len(piece) == 1) for piece in pieces[1::2]]
    if sorted(index for index, _ in slots) != list(range(count)) or not any(pieces[::2]):
        return None
    parts: Parts = list(pieces)
    parts[1::2] = slots
    return parts
