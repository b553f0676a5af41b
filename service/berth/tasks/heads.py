"""The kinds of head that transformers puts on an encoder. A task names the one that it reads."""

from dataclasses import dataclass
from typing import Literal

Per = Literal["batch", "sequence", "masks"]


@dataclass(frozen=True)
class HeadKind:
    name: str
    """A model family reads this head with its method `NAME_head`."""
    per: Per
    """Whether the output has a vector for each row, token or mask."""
    auto_class: str
    saved_as: tuple[str, ...] = ()
    """The suffixes of the transformers classes that have this head."""
    torch_outputs: tuple[str, ...] = ("logits",)
    output: str = "logits"


SEQUENCE = HeadKind(
    "sequence", "batch", "AutoModelForSequenceClassification", ("ForSequenceClassification",)
)
TOKEN = HeadKind(
    "token", "sequence", "AutoModelForTokenClassification", ("ForTokenClassification",)
)
ANSWER = HeadKind(
    "answer",
    "sequence",
    "AutoModelForQuestionAnswering",
    ("ForQuestionAnswering",),
    ("start_logits", "end_logits"),
)
MASK = HeadKind("mask", "masks", "AutoModelForMaskedLM", ("ForMaskedLM", "ForPreTraining"))
POOLING = HeadKind("pooling", "batch", "AutoModel", (), ("last_hidden_state",), "embedding")
"""Pooling comes from sentence-transformers' files, and not from a model family."""
MULTI_VECTOR = HeadKind(
    "multi_vector", "sequence", "AutoModel", (), ("last_hidden_state",), "embeddings"
)
"""ColBERT's projection of every token. Like `POOLING`, it does not come from a family."""
SPLADE = HeadKind("splade", "batch", "AutoModelForMaskedLM", output="term_weights")
"""The mask head on every token, pooled as sentence-transformers' files say."""
SPANS = HeadKind("spans", "masks", "AutoModel", output="span_parts")
"""GLiNER's head. Its "masks" are the positions of the labels and the words."""
