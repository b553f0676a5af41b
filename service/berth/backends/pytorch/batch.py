"""A batch as one buffer of integers, so that it reaches the device in one copy."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from berth.backends.picks import Picker
from berth.errors import BerthError
from berth.model.spec import Encoder
from berth.tokenization.batch import TokenBatch, cumulative

_SMALL_BUCKETS = (16, 32, 64, 128, 256)
_BUCKET_STEP, _LARGEST_BUCKET = 512, 8192
# Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
_ALIGNMENT = 4


@dataclass(frozen=True)
class Shape:
    """A buffer's capacity. Spare tokens belong to no sequence, and spare sequences are empty."""

    tokens: int
    rows: int
    outputs: int
    longest: int

    def holds(self, other: "Shape") -> bool:
        return all(getattr(self, f.name) >= getattr(other, f.name) for f in fields(self))

    @property
    def sections(self) -> list[slice]:
        """The buffer's slice for each of `Batch`'s tensors, in field order."""
        sections, start = [], 0
        for size in (*[self.tokens] * 4, self.rows + 1, self.outputs, self.rows + 1):
            sections.append(slice(start, start + size))
            start += size + -size % _ALIGNMENT
        return sections

    @property
    def size(self) -> int:
        return int(self.sections[-1].stop)


def bucket_shapes(max_tokens: int, max_rows: int, max_length: int) -> list[Shape]:
    """The shapes to capture, smallest first. Only tokens are bucketed: spare rows are cheap."""
    shapes = []
    for tokens in (*_SMALL_BUCKETS, *range(_BUCKET_STEP, _LARGEST_BUCKET + 1, _BUCKET_STEP)):
        rows = min(tokens, max_rows)
        shapes.append(Shape(tokens, rows, outputs=rows, longest=min(tokens, max_length)))
        if tokens >= max_tokens:
            break
    return shapes


@dataclass(frozen=True)
class Batch:
    """Views of a buffer on the device."""

    ids: Tensor
    token_type_ids: Tensor
    table_positions: Tensor
    """Each token's index into the position embedding table."""
    position_ids: Tensor
    """Each token's index in its row."""
    cu_seqlens: Tensor
    """Where each row starts, and where the last ends."""
    output_indices: Tensor
    """The tokens whose outputs are read."""
    cu_outputs: Tensor
    longest: int
    """An upper bound on sequence length. Attention would silently skip queries beyond it."""
    dtype: torch.dtype
    """The dtype of the hidden states between matmuls."""

    @classmethod
    def of(cls, buffer: Tensor, shape: Shape, dtype: torch.dtype) -> Self:
        views = (buffer[section] for section in shape.sections)
        values: list[Any] = [*views, shape.longest, dtype]
        return cls(*values)


@dataclass(frozen=True)
class Packed:
    """A batch on the host, with no spare room."""

    shape: Shape
    sections: list[NDArray[np.int64]]

    def write(self, buffer: NDArray[np.int32], shape: Shape) -> None:
        buffer[:] = 0
        for section, values in zip(shape.sections, self.sections, strict=True):
            buffer[section][: len(values)] = values
        for index in (-3, -1):  # The bounds: spare rows start and end where the last row ends.
            buffer[shape.sections[index]][self.shape.rows :] = self.sections[index][-1]

    @property
    def cu_seqlens(self) -> NDArray[np.int64]:
        return self.sections[-3]

    @property
    def cu_outputs(self) -> NDArray[np.int64]:
        return self.sections[-1]


class Packer:
    """Packs a batch and checks every index, since a bad index breaks the GPU for the process."""

    def __init__(self, encoder: Encoder, max_length: int, has_token_types: bool) -> None:
        embeddings = encoder.embeddings
        self._words, self._segments, self._positions = (
            len(table.weight) if table else None
            for table in (embeddings.words, embeddings.segments, embeddings.positions)
        )
        self._pad_id, self._max_length = embeddings.pad_id, max_length
        self._has_token_types, self._picker = has_token_types, Picker.of(encoder.head)

    def pack(self, batch: TokenBatch) -> Packed:
        ids, cu_seqlens, lengths = batch.input_ids, batch.cu_seqlens, batch.lengths
        starts = np.repeat(cu_seqlens[:-1], lengths)
        token_type_ids = batch.types() if self._has_token_types else 0 * ids
        table_positions = position_ids = np.arange(len(ids)) - starts
        if self._pad_id is not None:
            counted = cumulative(ids != self._pad_id)
            table_positions = (counted[1:] - counted[starts]) * (ids != self._pad_id) + self._pad_id
        output_indices, counts = self._picker.positions(batch)
        for name, values, limit in (
            ("row's length", lengths - 1, self._max_length),
            ("token id", ids, self._words),
            ("token type", token_type_ids, self._segments),
            ("position", table_positions, self._positions),
            ("mask's position", output_indices, np.repeat(lengths, counts)),
        ):
            if limit is not None and not ((values >= 0) & (values < limit)).all():
                raise BerthError(f"a {name} is outside the model's range")
        output_indices = output_indices + np.repeat(cu_seqlens[:-1], counts)
        return Packed(
            Shape(len(ids), len(batch), len(output_indices), int(lengths.max())),
            [
                ids,
                token_type_ids,
                table_positions,
                position_ids,
                cu_seqlens,
                output_indices,
                cumulative(counts),
            ],
        )
