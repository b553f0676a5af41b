"""Runs a version's description in numpy, and never opens its graph."""

from berth.backends.base import Backend, Session
from berth.repository.description import read_description
from tests.support.numpy_runtime import run_row


class NumpyBackend(Backend):
    def open(self, version):
        return NumpySession(read_description(version.contents))


class NumpySession(Session):
    def __init__(self, encoder):
        self._encoder = encoder

    def run(self, rows, *, wide=False):
        return [run_row(self._encoder, row.ids, row.segments)[0] for row in rows]
