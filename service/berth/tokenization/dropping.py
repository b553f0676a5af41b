"""A tensorizer for static embeddings that leave one token out, as model2vec's do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from berth.tokenization.batch import TokenBatch, cumulative
from berth.tokenization.tensorizer import Tensorizer, TokenSequence
from berth.tokenization.tokenizer import TextOrPair, Tokens


class DroppingTensorizer(Tensorizer):
    """Removes `dropped_id` from each sequence.

    Truncation comes first, so the token counts towards the length limit.
    """

    def __init__(self, tokenizer: Tokenizer, *, dropped_id: int, **options: Any) -> None:
        super().__init__(tokenizer, **options)
        self._dropped_id = dropped_id

    def join(self, *texts: Tokens) -> TokenSequence:
        masks = (text.ids != self._dropped_id for text in texts)
        both = zip(texts, masks, strict=True)
        return super().join(*(Tokens(text.ids[kept], text.offsets[kept]) for text, kept in both))

    def encode_batch(self, inputs: Sequence[TextOrPair], characters: int) -> TokenBatch:
        batch = super().encode_batch(inputs, characters)
        ids, starts, lengths = batch.input_ids.copy(), batch.cu_seqlens[:-1], batch.lengths
        # A sequence that is too long stays so, for the caller to truncate or split.
        kept = (ids != self._dropped_id) | (lengths > self.max_length).repeat(lengths)
        emptied = starts[~np.logical_or.reduceat(kept, starts)]
        ids[emptied], kept[emptied] = self._pad_id, True
        return TokenBatch(ids[kept], cumulative(kept)[batch.cu_seqlens])
