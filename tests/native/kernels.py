"""Runs one operation on the C++ core, and on its reference in numpy."""

import os
from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from berth.backends.native import why_unavailable
from berth.model.spec import Embeddings, Table

if reason := why_unavailable():
    pytest.skip(f"Berth's kernels are absent, since {reason}", allow_module_level=True)

from berth.backends.native import _core
from berth.backends.native.plan import Recorder
from tests.support.encoders import MAX_LENGTH
from tests.support.numpy_runtime import NumpyOperations

every_instruction_set = pytest.mark.parametrize("isa", _core.instruction_sets())
# Under the sanitizers these tests run without tests/conftest.py, which imports torch.
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("BERTH_TEST_EXAMPLES", 30)),  # Fewer under QEMU.
)
pool_of = cache(_core.Pool)


def as_embeddings(x):
    """A table whose row `i` is `x[i]`, so that ids choose an operation's input."""
    return Embeddings(Table("x", x), None, None, ())


def batch_of(rows, masks=None, segments=None):
    ids = np.concatenate(rows)
    masks = masks or [[0]] * len(rows)
    picks = np.array([place for own in masks for place in own], np.int64)
    segments = np.concatenate(segments) if segments else 0 * ids
    return _core.Batch(ids, segments, list(map(len, rows)), picks, list(map(len, masks)))


def record(isa, steps):
    plan = _core.Plan(isa)
    steps(Recorder(plan, MAX_LENGTH))
    return plan


def _rows_of(x, lengths):
    return np.split(np.arange(len(x)), np.cumsum(lengths)[:-1]) if lengths else [np.arange(len(x))]


def native(isa, steps, x, lengths=None, masks=None, threads=1):
    """`steps(operations, x)` on the rows of `x`, as sequences of these lengths."""
    plan = record(isa, lambda ops: steps(ops, ops.embed(as_embeddings(x))))
    return plan.run(batch_of(_rows_of(x, lengths), masks), pool_of(threads))


def reference(steps, x, lengths=None, masks=None):
    """The same in float64, one sequence at a time."""
    outputs = []
    for index, ids in enumerate(_rows_of(x, lengths)):
        ops = NumpyOperations(ids, 0 * ids, masks[index] if masks else [0])
        outputs.append(steps(ops, ops.embed(as_embeddings(x))))
    return np.concatenate(outputs)
