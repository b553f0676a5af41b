"""Workers write one file of weights at the same time."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from berth.backends.native.shared import SharedArrays

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")

ARRAYS = [np.full((3, 1 + number % 50), number, np.float32) for number in range(5000)]


@pytest.fixture
def file():
    with open(os.memfd_create("weights"), "rb") as file:
        yield file


def keep_all(file):
    # Like a descriptor that is sent to a worker, a duplicate has the same position in the file.
    with closing(SharedArrays(os.dup(file.fileno()), 0)) as shared:
        return [shared.keep(array) for array in ARRAYS]


def test_no_writer_moves_anothers_arrays(file):
    with ThreadPoolExecutor(4) as workers:
        for kept in list(workers.map(keep_all, [file] * 4)):
            assert all(map(np.array_equal, kept, ARRAYS))


def test_a_write_that_is_cut_short_is_finished(file, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, start: pwrite(file, data[:250], start))
    assert all(map(np.array_equal, keep_all(file), ARRAYS))
