"""What sentence-transformers' CrossEncoder adds to a classifier: a length, a prompt, a sigmoid."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from berth.errors import BerthError, clip
from berth.exporter.sources.sentence_config import encoder_config, is_cross_encoder, model_config

# Berth gives a lone output raw (regress) and through a sigmoid (rerank), and several through a
# softmax, or a sigmoid each.
_ACTIVATIONS = {"Identity", "Sigmoid", "Softmax"}


@dataclass(frozen=True)
class CrossEncoder:
    """The defaults are those of a plain checkpoint."""

    max_length: int | None = None
    lowercase: bool = False
    prompt: str = ""
    sigmoid: bool = False


def read_cross_encoder(folder: Path, config: Mapping[str, Any]) -> CrossEncoder:
    """`config` is config.json, where releases before 5.4 kept the activation."""
    activation = (config.get("sentence_transformers") or {}).get("activation_fn")
    activation = activation or config.get("sbert_ce_default_activation_function")
    if not is_cross_encoder(folder):
        return CrossEncoder(sigmoid=_is_sigmoid(activation))
    encoder, model = encoder_config(folder), model_config(folder)
    return CrossEncoder(
        max_length=encoder.max_seq_length,
        lowercase=encoder.do_lower_case,
        prompt=model.prompts.get(model.default_prompt_name or "") or "",
        sigmoid=_is_sigmoid(model.activation_fn or activation),
    )


def _is_sigmoid(activation: str | None) -> bool:
    library, _, name = str(activation or "torch.nn.Identity").rpartition(".")
    if not (library.startswith("torch.nn") and name in _ACTIVATIONS):
        raise BerthError(
            f"the cross-encoder's activation_fn is {clip(str(activation))}, which Berth lacks. "
            "Save it with Identity or Sigmoid, and apply the function to Berth's scores."
        )
    return name == "Sigmoid"
