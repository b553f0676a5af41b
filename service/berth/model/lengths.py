"""Whether a model's `max_position_embeddings` is a limit, or only a number in its config."""

from typing import Any

LONGEST_ROW = 32768
"""The maximum sequence length of a model that has no limit of its own."""

_FIXED = ("default", "linear", "llama3")


def has_position_limit(config: Any) -> bool:
    """Whether a longer row would leave the table of positions, or change the rotary frequencies.

    `config` is transformers' own. A key that its class does not declare has no effect on the model.
    """
    declared = type(config)
    if hasattr(declared, "position_biased_input"):  # DeBERTa
        return bool(config.position_biased_input)
    if not (rope := hasattr(declared, "rope_parameters") and config.rope_parameters):
        return True
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return any(one.get("rope_type") not in _FIXED for one in by_layer_type or [rope])
