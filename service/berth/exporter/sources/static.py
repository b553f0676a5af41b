"""Static embeddings: a table with a vector for each token, and no layers.

sentence-transformers' StaticEmbedding and model2vec name the table differently, and read a text
differently: model2vec leaves out unknown tokens, and has a length and `normalize` of its own.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import transformers
from pydantic import BaseModel, PositiveInt
from tokenizers import Tokenizer

from berth.decoding import read_text
from berth.errors import BerthError, first_line
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.layout import CONFIG, TOKENIZER
from berth.exporter.sources.tokenizer.saved import SavedTokenizer
from berth.exporter.sources.weights import Weights
from berth.model.spec import Floats
from berth.repository.manifest import SpecialTokens
from berth.tokenization.tokenizer import drop_training_settings

_MODEL2VEC_TABLE, _TABLE = "embeddings", "embedding.weight"


class _Model2Vec(BaseModel):
    """model2vec's config.json. Its other keys only record how the model was distilled."""

    normalize: bool = False
    max_length: PositiveInt | None = 512


@dataclass(frozen=True)
class StaticModel:
    table: Floats
    """The token vectors. The last row is zeros, for the pad token, so an empty text gets zeros."""
    tokenizer: SavedTokenizer
    normalizes: bool
    """Whether model2vec's own config asks to normalize the vectors."""


def read_static(folder: Path) -> StaticModel:
    weights = Weights(folder)
    if f"{_MODEL2VEC_TABLE}.indices" in weights:
        raise BerthError("this is a sparse model2vec model, which Berth cannot serve.")
    own = None
    if _MODEL2VEC_TABLE in weights:
        own = read_json(_Model2Vec, folder / CONFIG, absent="{}")
    table = _model2vec_table(weights) if own else _read_whole(weights, _TABLE)
    weights.refuse_unread([_TABLE])
    tokenizer = _read_tokenizer(folder / TOKENIZER, own, pad_id=len(table))
    if table.ndim != 2 or tokenizer.size > len(table):
        raise BerthError(
            f"the tokenizer has {tokenizer.size} tokens, "
            f"but the embedding table is {list(table.shape)}."
        )
    return StaticModel(np.pad(table, ((0, 1), (0, 0))), tokenizer, bool(own and own.normalize))


def _read_whole(weights: Weights, name: str) -> Floats:
    return weights.read(name, *weights.shape_of(name))


def _model2vec_table(weights: Weights) -> Floats:
    """Builds the full table. Tokens may share rows by `mapping`, and be scaled by `weights`."""
    table = _read_whole(weights, _MODEL2VEC_TABLE)
    if "mapping" in weights:
        rows = _read_whole(weights, "mapping").astype(np.int64)
        if rows.min() < 0 or rows.max() >= len(table):
            raise BerthError(f"the model's mapping points outside its table of {len(table)} rows.")
        table = table[rows]
    return table * weights.read("weights", len(table))[:, None] if "weights" in weights else table


def _read_tokenizer(path: Path, model2vec: _Model2Vec | None, pad_id: int) -> SavedTokenizer:
    serialized = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(serialized)
    except Exception as error:
        raise BerthError(f"{path} cannot be read: {first_line(error)}") from error
    truncation = {} if model2vec else tokenizer.truncation or {}
    drop_training_settings(tokenizer)
    model = json.loads(serialized)["model"]
    unknown_id = model.get("unk_id", tokenizer.token_to_id(model.get("unk_token") or ""))
    reference = transformers.TokenizersBackend(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizer, truncation_side=truncation.get("direction", "right")
    )
    reference.backend_tokenizer.post_processor = None  # Neither library adds special tokens.
    return SavedTokenizer(
        reference=reference,
        rebuilds_alike=True,
        class_name=type(reference).__name__,
        special_tokens=SpecialTokens(pad_id=pad_id, unknown_id=unknown_id),
        size=max(tokenizer.get_vocab().values()) + 1,
        max_length=model2vec.max_length if model2vec else truncation.get("max_length"),
        dropped_id=unknown_id if model2vec else None,
    )
