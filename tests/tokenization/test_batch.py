import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from berth.backends.picks import Picker
from berth.tokenization.batch import TokenBatch, finite_sequences
from berth.tokenization.tensorizer import TokenSequence, pack

sequences = st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=6), min_size=1, max_size=8)


def packed(lists, with_masks):
    rows = [TokenSequence(ids, ids % 2, ids, ids) for ids in map(np.array, lists)]
    for row in rows if with_masks else ():
        row.mask_positions = list(range(0, len(row), 2))
    return pack(rows)


def fields(batch):
    arrays = batch.input_ids, batch.cu_seqlens, batch.types(), *Picker("masks").positions(batch)
    return [array.tolist() for array in arrays]


@given(sequences, st.booleans(), st.data())
def test_a_selection_is_the_batch_of_those_sequences(lists, with_masks, data):
    chosen = data.draw(st.lists(st.integers(0, len(lists) - 1), min_size=1))
    expected = packed([lists[index] for index in chosen], with_masks)
    assert fields(packed(lists, with_masks).select(chosen)) == fields(expected)


@given(st.lists(sequences, min_size=1, max_size=4), st.booleans())
def test_joined_batches_are_the_batch_of_all_their_sequences(parts, with_masks):
    joined = TokenBatch.concatenate([packed(lists, with_masks) for lists in parts])
    assert fields(joined) == fields(packed([ids for lists in parts for ids in lists], with_masks))


@given(sequences)
def test_an_output_for_each_token_is_split_and_checked_by_sequence(lists):
    batch = packed(lists, with_masks=False)
    assert [own.tolist() for own in batch.split(batch.input_ids, per_sequence=False)] == lists
    output = np.where(batch.input_ids < 20, np.nan, 1.0)[:, None]
    assert finite_sequences(output, batch.cu_seqlens).tolist() == [min(i) >= 20 for i in lists]
