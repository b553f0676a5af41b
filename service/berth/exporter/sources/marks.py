"""Makes an encoder read `token_type_ids` as marks on the tokens to skip, and not as segments."""

from dataclasses import replace

from berth.errors import BerthError
from berth.model.spec import Disentangled, Encoder
from berth.repository.manifest import Vectors


def reading_marks(encoder: Encoder, vectors: Vectors) -> Encoder:
    """Returns `encoder`, adapted for a model whose `vectors.marks_tokens` is true."""
    if segments := encoder.embeddings.segments:
        # A marked token is still in the first segment.
        segments = replace(segments, weight=segments.weight[[0, 0]])
        encoder = replace(encoder, embeddings=replace(encoder.embeddings, segments=segments))
    if not (expansion := vectors.late_interaction and vectors.late_interaction.expansion):
        return encoder
    for attention in (layer.attention for layer in encoder.layers):
        # In both cases below, transformers masks every key for an expansion token, so the token's
        # vector is meaningless.
        if isinstance(attention.position, Disentangled):
            raise BerthError("Berth cannot do query expansion that is not attended on DeBERTa.")
        if attention.window is not None and attention.window < expansion.length - 1:
            raise BerthError(
                f"the model expands a query to {expansion.length} tokens that are not attended, "
                f"and its sliding window reaches only {attention.window}. Save it with a query "
                f"length of at most {attention.window + 1}, or without query expansion."
            )
    layers = (
        replace(layer, attention=replace(layer.attention, skips_marked=True))
        for layer in encoder.layers
    )
    return replace(encoder, layers=tuple(layers))
