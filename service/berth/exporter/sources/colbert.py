"""What a ColBERT model adds to its encoder: a projection, markers, expansion and a skiplist."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from berth.errors import BerthError
from berth.exporter.sources.colbert_config import (
    ColbertConfig,
    QueryExpansion,
    is_colbert,
    is_stanford,
    projection_modules,
    read_colbert_config,
)
from berth.exporter.sources.sentence_modules import SentenceModules, read_steps, truncation
from berth.exporter.sources.weights import Weights
from berth.model.spec import Linear, Normalize
from berth.repository.manifest import Expansion, LateInteraction, Side, Vectors

PROJECTION = "linear"
"""The name of the projection among the encoder's weights, in Stanford's layout."""


def read_colbert(folder: Path, weights: Weights, hidden: int) -> SentenceModules:
    """Reads the head. `with_late_interaction` adds what depends on the tokenizer and the length."""
    if not is_colbert(folder):
        raise BerthError(
            "this is not a ColBERT model: neither Stanford's library, PyLate nor "
            "MultiVectorEncoder saved it. Without a trained projection, its token vectors are of "
            "no use for search."
        )
    config = read_colbert_config(folder)
    if is_stanford(folder):
        name = f"{PROJECTION}.weight"
        modules = SentenceModules(
            [], [Linear(PROJECTION, weights.read(name, weights.shape_of(name)[0], hidden))]
        )
    else:
        modules = SentenceModules([], read_steps(folder, projection_modules(folder), hidden))
    steps = modules.steps + truncation(config.truncate_dim, modules.width(hidden))
    is_normalized = bool(steps) and isinstance(steps[-1], Normalize)
    if (config.ends_normalized or config.truncate_dim) and not is_normalized:
        steps, is_normalized = [*steps, Normalize()], True
    vectors = Vectors(
        normalized=is_normalized,
        prompts=config.prompts,
        default_prompt="document",
        similarity=config.similarity,
    )
    max_length = config.document_length or config.max_length
    return SentenceModules([], steps, max_length, config.lowercase, vectors)


def with_late_interaction(
    modules: SentenceModules, folder: Path, tokenizer: Any, length: int, usual: int, limit: int
) -> tuple[SentenceModules, int]:
    """Adds the query and document settings to `modules`, for documents of `length` tokens.

    Also returns the longest sequence that a query or document can have. The markers are added to
    `tokenizer`, a transformers tokenizer. `usual` is the query length for a model that states none,
    and `limit` is the maximum length of any sequence.
    """
    config = read_colbert_config(folder)
    _keep_markers_whole(config, tokenizer, required=is_stanford(folder))
    expansion = config.expansion
    query_length = min(config.query_length or config.max_length or usual, limit)
    if expansion:
        if expansion.length > limit:
            raise BerthError(
                f"the model pads a query to {expansion.length} tokens, but its maximum length is "
                f"{limit}. Give a larger --max-length."
            )
        is_fixed = expansion.strategy == "fixed"
        query_length = expansion.length if is_fixed else max(query_length, expansion.length)

    def side(name: str, length: int) -> Side:
        vocabulary, words = tokenizer.get_vocab(), config.skipped.get(name, ())
        return Side(length=length, skipped_ids=[vocabulary[w] for w in words if w in vocabulary])

    settings = LateInteraction(
        query=side("query", query_length),
        document=side("document", length),
        expansion=_expansion(expansion, tokenizer) if expansion else None,
    )
    vectors = modules.vectors.model_copy(update={"late_interaction": settings})
    return replace(modules, vectors=vectors), max(length, query_length)


def _keep_markers_whole(config: ColbertConfig, tokenizer: Any, *, required: bool) -> None:
    """Makes each marker one token. BERT's tokenizer splits `[unused0]`, though it has the token."""
    vocabulary = tokenizer.get_vocab()
    for prefix in config.markers:
        marker = next((one for one in (prefix, prefix.split()[0]) if one in vocabulary), None)
        if marker is None and required:
            raise BerthError(
                f"the marker {prefix.strip()} is not in the vocabulary. Name the model's own in "
                "artifact.metadata, as query_token_id and doc_token_id."
            )
        if marker and tokenizer.tokenize(marker) != [marker]:
            tokenizer.add_tokens([AddedToken(marker, normalized=False, special=True)])


def _expansion(saved: QueryExpansion, tokenizer: Any) -> Expansion:
    if tokenizer.padding_side != "right":
        raise BerthError("Berth cannot do query expansion with a padding_side of left.")
    token = saved.token or tokenizer.mask_token or tokenizer.eos_token
    if (token_id := tokenizer.get_vocab().get(token)) is None:
        raise BerthError(f"the tokenizer has no {token or 'mask token'} to expand a query with.")
    return Expansion(length=saved.length, token_id=token_id, attended=saved.attend)
