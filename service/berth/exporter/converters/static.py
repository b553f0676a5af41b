"""Berth's own graph for static embeddings: an `Encoder` with no layers."""

from dataclasses import replace
from pathlib import Path

from berth.errors import BerthError
from berth.exporter.converters.base import ModelInfo
from berth.exporter.converters.direct import Direct
from berth.exporter.options import SHORTEST_LIMIT
from berth.exporter.sources.sentence_modules import modules_of
from berth.exporter.sources.stack import Stack
from berth.exporter.sources.static import read_static
from berth.exporter.task_config import TaskConfig, TaskOptions, check_max_length, name_outputs
from berth.model.cost import attention_length
from berth.model.lengths import LONGEST_ROW
from berth.model.spec import Embeddings, Encoder, Normalize, Table
from berth.repository.manifest import Limits
from berth.tasks.embedding import Embedding


class Static(Direct):
    """Converts static embeddings.

    They have no transformers config, so only `write` is inherited.
    """

    def __init__(
        self, stack: Stack, options: TaskOptions, tokenizer: Path | None, layout: str
    ) -> None:
        if options.task not in (None, Embedding.name):
            raise BerthError(f"these are static embeddings, which cannot do {options.task}.")
        if tokenizer:
            raise BerthError("--tokenizer is not for static embeddings, which have their own.")
        name_outputs(Embedding, options, {}, multi_label=False)  # Refuses --labels.
        check_max_length(options.max_length, LONGEST_ROW)
        model = read_static(stack.encoder_folder)
        hidden = model.table.shape[1]
        modules = modules_of(stack, hidden)
        if model.normalizes and not modules.steps:
            vectors = modules.vectors.model_copy(update={"normalized": True})
            modules = replace(modules, steps=[Normalize()], vectors=vectors)
        length = options.max_length or min(model.tokenizer.max_length or LONGEST_ROW, LONGEST_ROW)
        if length < SHORTEST_LIMIT:
            raise BerthError(f"the model's max_length is only {length} tokens. Give --max-length.")
        words = Embeddings(Table("embedding", model.table), None, None, ())
        self._encoder = Encoder(words, (), None, modules.head)
        self.info = ModelInfo(
            "static",
            TaskConfig(Embedding, [], False, length, modules.width(hidden), modules),
            Limits(max_length=length),
            model.tokenizer,
            takes_token_types=False,
            layout=layout,
            must_ignore_padding=True,
            attention_length=attention_length(self._encoder),
        )

    def original(self) -> None:
        """transformers has no such model."""
