"""What sentence-transformers' CrossEncoder adds to a classifier: a length, a prompt, a sigmoid."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from berth.errors import BerthError, clip
from berth.exporter.sources.chat import Chat, for_pairs
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.sentence_config import (
    Exact,
    encoder_config,
    has_logit_score,
    is_cross_encoder,
    listed_modules,
    model_config,
)

# Berth returns a single output raw (regress) or through a sigmoid (rerank), and several through a
# softmax, or a sigmoid each.
_ACTIVATIONS = {"Identity", "Sigmoid", "Softmax"}


class LogitScore(Exact):
    """A yes/no reranker's score: the next token's logit for one id, less that for the other."""

    true_token_id: int
    false_token_id: int | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


@dataclass(frozen=True)
class CrossEncoder:
    """A cross-encoder's settings. The defaults are those of a plain checkpoint."""

    max_length: int | None = None
    lowercase: bool = False
    prompt: str = ""
    sigmoid: bool = False
    chat: Chat | None = None
    logit_score: LogitScore | None = None


def read_cross_encoder(folder: Path, config: Mapping[str, Any]) -> CrossEncoder:
    """Reads a cross-encoder's settings.

    `config` is config.json, where sentence-transformers before 5.4 kept the activation.
    """
    activation = (config.get("sentence_transformers") or {}).get("activation_fn")
    activation = activation or config.get("sbert_ce_default_activation_function")
    if not is_cross_encoder(folder):
        return CrossEncoder(sigmoid=_is_sigmoid(activation))
    encoder, model = encoder_config(folder), model_config(folder)
    scoring = folder / listed_modules(folder)[-1].path / "config.json"
    return CrossEncoder(
        max_length=encoder.max_seq_length,
        lowercase=encoder.do_lower_case,
        prompt=model.prompts.get(model.default_prompt_name or "") or "",
        sigmoid=_is_sigmoid(model.activation_fn or activation),
        chat=encoder.chat(is_pair=True),
        logit_score=read_json(LogitScore, scoring) if has_logit_score(folder) else None,
    )


def as_yes_no_reranker(model_type: str, tokenizer: Any) -> CrossEncoder:
    """Sets up a plain language model as a yes/no reranker, as CrossEncoder would."""
    chat, vocabulary = for_pairs(Chat(is_pair=True), model_type, tokenizer), tokenizer.get_vocab()
    if not (chat.takes(tokenizer) and {"yes", "no"} <= vocabulary.keys()):
        raise BerthError(
            "this language model has no trained head. To score as a yes/no reranker, it needs the "
            "tokens yes and no, and a chat template that shows a message of role query and one "
            "of role document."
        )
    score = LogitScore(true_token_id=vocabulary["yes"], false_token_id=vocabulary["no"])
    return CrossEncoder(chat=chat, logit_score=score)


def _is_sigmoid(activation: str | None) -> bool:
    library, _, name = str(activation or "torch.nn.Identity").rpartition(".")
    if not (library.startswith("torch.nn") and name in _ACTIVATIONS):
        raise BerthError(
            f"the cross-encoder's activation_fn is {clip(str(activation))}, which is not "
            "supported. Save the model with Identity or Sigmoid, and apply your function to "
            "Berth's scores."
        )
    return name == "Sigmoid"
