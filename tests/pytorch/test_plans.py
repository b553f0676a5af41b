"""Plans in plain PyTorch, against numpy: buckets, spare room and bad input."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from berth.backends.pytorch.batch import Packer, Shape, bucket_shapes
from berth.backends.pytorch.kernels import Kernels
from berth.errors import BerthError
from berth.model import spec
from berth.tokenization.tensorizer import pack
from tests.pytorch.plans import assert_right, batch_of, rows_of, run
from tests.support.encoders import MAX_LENGTH, POSITIONS, random_encoder, random_linear

ROOMY = Shape(tokens=512, rows=9, outputs=200, longest=MAX_LENGTH)


class Poisoning(Kernels):
    """A GPU's attention leaves whatever was in memory where no row is."""

    def attend(self, q, k, v, batch, picked, terms):
        output = super().attend(q, k, v, batch, picked, terms)
        output[(batch.cu_outputs if picked else batch.cu_seqlens)[-1] :] = torch.nan
        return output


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("picks", [None, "first", "last", "masks"])
@pytest.mark.parametrize("shape", [None, ROOMY], ids=["exact", "roomy"])
def test_spare_room_changes_no_row(position, picks, shape):
    encoder, rows = random_encoder(position, picks=picks), rows_of(1, 290, 7, 33)
    assert_right(run(encoder, Poisoning(), rows, shape), encoder, rows)


@pytest.mark.parametrize("shape", [None, ROOMY, replace(ROOMY, tokens=41)])
def test_every_pooling(shape):
    head = spec.Head((spec.Pool(get_args(spec.Pooling)), spec.Normalize()))
    encoder, rows = replace(random_encoder(), head=head), rows_of(1, 7, 33)
    assert_right(run(encoder, Poisoning(), rows, shape), encoder, rows, 1e-5)


@pytest.mark.parametrize("mode", ["max", "sum"])
def test_splade_with_spare_room(mode):
    head = spec.Head((spec.Splade(random_linear(np.random.default_rng(0), 36, 1100), mode),))
    encoder, rows = replace(random_encoder(), head=head), rows_of(1, 7, 33)
    assert_right(run(encoder, Poisoning(), rows, ROOMY), encoder, rows)


def test_positions_skip_pad_tokens_in_each_row():
    encoder, rows = random_encoder(), rows_of(90, 80, 3)
    encoder = replace(encoder, embeddings=replace(encoder.embeddings, pad_id=7))
    assert all(7 in row.ids for row in rows[:2])
    assert_right(run(encoder, Kernels(), rows), encoder, rows)


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-2), (torch.float32, 1e-4)])
def test_fp16_weights_run_in_either_precision(position, dtype, tolerance):
    encoder, rows = random_encoder(position, "fp16"), rows_of(20, 3)
    assert_right(run(encoder, Kernels(), rows, dtype=dtype), encoder, rows, tolerance)


@given(st.integers(1, 8192), st.integers(1, 300), st.lists(st.integers(1, 300), min_size=1))
def test_every_batch_within_the_limits_has_a_bucket_near_its_size(max_tokens, max_rows, lengths):
    tokens, rows = sum(lengths), len(lengths)
    shapes = bucket_shapes(max(max_tokens, tokens), max(max_rows, rows), MAX_LENGTH)
    shape = next(s for s in shapes if s.holds(Shape(tokens, rows, rows, max(lengths))))
    assert shape.tokens <= max(16, min(2 * tokens, tokens + 511))
    assert all(section.start % 4 == 0 for section in shape.sections)


def test_spare_rows_are_empty():
    batch = batch_of(random_encoder(picks="masks"), rows_of(4, 2), Shape(8, 4, 5, 8))
    assert batch.cu_seqlens.tolist() == [0, 4, 6, 6, 6]
    assert batch.position_ids.tolist() == [0, 1, 2, 3, 0, 1, 0, 0]
    assert (batch.output_indices.tolist(), batch.cu_outputs.tolist()) == (
        [3, 0, 5, 0, 0],
        [0, 2, 3, 3, 3],
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ids": np.array([1, 50])}, "token id"),
        ({"ids": np.array([-1, 1])}, "token id"),
        ({"ids": np.array([2**32, 1])}, "token id"),
        ({"token_type_ids": np.array([0, 2])}, "token type"),
        ({"mask_positions": [2]}, "mask's position"),
        ({"ids": np.ones(MAX_LENGTH + 1, int)}, "row's length"),
    ],
)
def test_no_bad_index_reaches_the_device(change, cause):
    good, bad = rows_of(9, 2)
    with pytest.raises(BerthError, match=cause):
        Packer(random_encoder(picks="masks"), MAX_LENGTH, True).pack(
            pack([good, replace(bad, **change)])
        )


@pytest.mark.parametrize(
    "position",
    [
        spec.Rotary(np.ones(5, np.float32)),
        spec.DistanceBias(np.ones((3, MAX_LENGTH), np.float32)),
        spec.Disentangled(np.full(599, 8, np.int32), np.ones((3, 8, 12), np.float32), None),
    ],
)
def test_tables_that_a_kernel_would_overrun_are_refused(position):
    encoder = random_encoder()
    layer = replace(
        encoder.layers[0], attention=replace(encoder.layers[0].attention, position=position)
    )
    with pytest.raises(BerthError, match=r"encoder\.json is damaged"):
        run(replace(encoder, layers=(layer,)), Kernels(), rows_of(3))
