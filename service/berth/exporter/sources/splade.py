"""What sentence-transformers' SparseEncoder adds to a masked language model."""

from pathlib import Path
from typing import Literal

from berth.errors import BerthError
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.sentence_config import (
    Exact,
    encoder_config,
    is_splade,
    listed_modules,
    model_config,
)
from berth.exporter.sources.sentence_modules import SentenceModules, vectors_of
from berth.model.spec import Head, Linear, Splade
from berth.repository.manifest import Vectors


class SpladeConfig(Exact):
    """SpladePooling's config. The defaults are SparseEncoder's for a plain masked LM."""

    pooling_strategy: Literal["max", "sum"] = "max"
    activation_function: Literal["relu", "log1p_relu"] = "relu"
    # None of these changes a vector.
    embedding_dimension: int | None = None
    word_embedding_dimension: int | None = None
    chunk_size: int | None = None

    def head(self, mask_head: Head) -> Head:
        *transform, decoder = mask_head.steps
        assert isinstance(decoder, Linear)
        logs = 2 if self.activation_function == "log1p_relu" else 1
        return Head((*transform, Splade(decoder, self.pooling_strategy, logs)))


def read_splade(folder: Path) -> SpladeConfig:
    if not (listed := listed_modules(folder)):
        return SpladeConfig()
    if not is_splade(folder):
        raise BerthError(
            "modules.json lists no SpladePooling. If this is a SPLADE model all the same, "
            "export a copy without that file."
        )
    default = "fill-mask" if listed[0].kind == "MLMTransformer" else "feature-extraction"
    if (task := encoder_config(folder).transformer_task or default) != "fill-mask":
        raise BerthError(f"SpladePooling needs a transformer_task of fill-mask, not {task}.")
    return read_json(SpladeConfig, folder / listed[1].path / "config.json")


def splade_settings(folder: Path) -> SentenceModules:
    """The length, lowercasing and prompts. The head does the pooling."""
    if not is_splade(folder):
        return SentenceModules(modes=[], vectors=Vectors(similarity="dot"))
    encoder, model = encoder_config(folder), model_config(folder)
    if model.truncate_dim:
        raise BerthError("Berth does not support truncate_dim in a SPLADE model. Remove it.")
    vectors = vectors_of(model, similarity="dot")
    vectors.top_k = model.max_active_dims
    reading = encoder.max_seq_length, encoder.do_lower_case
    return SentenceModules([], [], *reading, vectors, encoder.chat(is_pair=False))
