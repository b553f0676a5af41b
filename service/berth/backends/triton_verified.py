"""Sends requests only to Triton replicas whose weights match the gateway's version.

Triton tells only a name and a version, and may be restarted on other files under the same ones.
So each copy that it loads must give the answers stored at export before it gets a request.
"""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

from berth.backends.base import Feeds, Floats
from berth.backends.padded import GraphRunner
from berth.backends.triton_pool import LoadedCopy, TritonPool
from berth.errors import BackendUnavailableError, BerthError, first_line
from berth.repository.layout import Reference

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
# Recheck this often, to catch a reload that the pool's poll missed.
_RECHECK_SECONDS = 30.0
_RETRY_SECONDS = 2.0


class _Verdict(NamedTuple):
    failure: str
    expires: float


class VerifiedTritonModel(GraphRunner):
    def __init__(
        self,
        pool: TritonPool,
        reference: Reference,
        open_model: Callable[[TritonPool], GraphRunner],
        check: Callable[[GraphRunner], None],
    ) -> None:
        """`check` raises for a runner that gives other answers than at export."""
        self._pool, self._reference, self._open, self._check = pool, reference, open_model, check
        verdicts: weakref.WeakKeyDictionary[LoadedCopy, _Verdict] = weakref.WeakKeyDictionary()
        self._verdicts = verdicts
        self._logged: weakref.WeakSet[LoadedCopy] = weakref.WeakSet()
        for copy in pool.copies(reference):
            self._verify(copy)
        if (failures := [verdict.failure for verdict in verdicts.values()]) and all(failures):
            raise BerthError(failures[0])
        # With no replica to ask, this raises and says why.
        self._runner = open_model(pool.only(lambda c: c in verdicts and not verdicts[c].failure))
        threading.Thread(
            target=_watch, args=(weakref.ref(self), pool), name="berth-triton-check", daemon=True
        ).start()

    @property
    def available(self) -> bool:
        return self._runner.available

    def run(self, feeds: Feeds, *, intra_op: bool = False) -> Floats:
        return self._runner.run(feeds, intra_op=intra_op)

    def check_copies(self) -> None:
        for copy in self._pool.copies(self._reference):
            if copy not in self._verdicts or self._verdicts[copy].expires <= time.monotonic():
                self._verify(copy)
            verdict = self._verdicts.get(copy)
            if verdict and verdict.failure and copy not in self._logged:
                self._logged.add(copy)
                message = "Triton at %s gets no requests for %s: %s"
                logger.error(message, copy.address, self._reference, verdict.failure)

    def _verify(self, copy: LoadedCopy) -> None:
        earlier = self._verdicts.get(copy)
        failure, seconds = "", _RECHECK_SECONDS
        try:
            self._check(self._open(self._pool.only(lambda other: other is copy)))
        except BackendUnavailableError:
            return
        except BerthError as error:
            failure = str(error)
        except Exception as error:  # May be transient, so keep the copy's earlier verdict.
            failure, seconds = earlier.failure if earlier else first_line(error), _RETRY_SECONDS
        self._verdicts[copy] = _Verdict(failure, time.monotonic() + seconds)


def _watch(watched: weakref.ref[VerifiedTritonModel], pool: TritonPool) -> None:
    while not pool.closed.wait(_POLL_SECONDS) and (model := watched()):
        model.check_copies()
        del model  # Or a retired model would never be freed.
