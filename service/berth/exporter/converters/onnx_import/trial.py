"""Runs a graph as it came, to learn which sizes it really takes."""

import logging
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from berth.backends.base import Floats
from berth.backends.cores import usable_cores
from berth.backends.onnx_runtime import open_session
from berth.errors import BerthError, first_line
from berth.exporter.converters.onnx_import.inputs import Input
from berth.exporter.converters.onnx_import.outputs import Output, Size, width_of

logger = logging.getLogger(__name__)

_OTHER_SIZES = {"batch": (1, 2, 3), "sequence": (2, 7, 8), "masks": (1, 2, 3)}
_TRACED_BATCHES = (1, 2, 3, 4, 8, 16, 32, 64)
_SHORT = 7
_USUAL_LENGTH = 512
_AXES = {"mask_positions": ("batch", "masks"), "valid_length": ("batch",)}


class Trial:
    """Trial runs of a graph. `size` is an input size that works, and `results` are its outputs."""

    def __init__(
        self, path: Path, inputs: Mapping[str, Input], token: int, max_length: int | None
    ) -> None:
        """Trial inputs repeat the id `token`. `max_length` is tried if a short sequence fails."""
        self._inputs, self._token = inputs, token
        self._declared = {
            axis: size
            for role, tensor in inputs.items()
            for axis, size in zip(_axes(role), tensor.sizes, strict=False)
            if size
        }
        try:
            self._session = open_session(path, usable_cores())
        except Exception as error:
            raise BerthError(f"ONNX Runtime cannot load {path}: {first_line(error)}") from error
        self.size, self.results = self._first_run(max_length)

    def fixed(self, axis: str, output: Output) -> int | None:
        """Returns the only size that works on `axis`, or None if the axis is dynamic.

        Tracing often hard-codes a size inside a graph whose axis is declared dynamic.
        """
        if axis in self._declared:
            return self._declared[axis]
        if all(self._runs(replace(self.size, **{axis: n}), output) for n in _OTHER_SIZES[axis]):
            return None
        size: int = getattr(self.size, axis)
        logger.warning("The %s axis is declared dynamic, but is served at %d only.", axis, size)
        return size

    def longest(self, most: int, output: Output) -> int:
        """The longest row that runs, up to `most` tokens."""

        def fails(length: int) -> bool:
            return not self._runs(replace(self.size, sequence=length), output)

        # Double the length gradually, since one far past the limit could exhaust the memory.
        good, tried = _SHORT, min(most, _USUAL_LENGTH)
        while not fails(tried):
            if tried == most:
                return most
            good, tried = tried, min(most, 2 * tried)
        return good + bisect_left(range(good + 1, tried), True, key=fails)

    def embeds(self, token: int) -> bool:
        try:
            self._run(self.size, token)
        except Exception:
            return False
        return True

    def _first_run(self, max_length: int | None) -> tuple[Size, dict[str, Floats]]:
        lengths = [_SHORT, max_length] if max_length else [_SHORT]
        tried = {"sequence": lengths, "batch": list(_TRACED_BATCHES), "masks": [1]}
        tried |= {axis: [size] for axis, size in self._declared.items()}
        failures = []
        for sizes in product(*tried.values()):
            size = Size(**dict(zip(tried, sizes, strict=True)))
            try:
                return size, self._run(size, self._token)
            except Exception as error:
                failures.append(f"{size.sequence} tokens: {first_line(error)}")
        fix = "" if "sequence" in self._declared else "give its traced length as --max-length, or "
        raise BerthError(
            f"the graph does not run on {failures[0]}\nTo fix this, {fix}check --inputs."
        )

    def _runs(self, size: Size, output: Output) -> bool:
        try:
            results = self._run(size, self._token)
        except Exception:
            return False
        return sum(width_of(results[n], size, output.per) for n in output.names) == output.width

    def _run(self, size: Size, token: int) -> dict[str, Floats]:
        values = {"input_ids": token, "attention_mask": 1, "valid_length": size.sequence}
        feeds = {}
        for role, tensor in self._inputs.items():
            shape = [getattr(size, axis) for axis in _axes(role)]
            shape += [1] * (len(tensor.sizes) - len(shape))
            feeds[tensor.name] = np.full(shape, values.get(role, 0), tensor.dtype.numpy())
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, feeds), strict=True))


def _axes(role: str) -> tuple[str, ...]:
    return _AXES.get(role, ("batch", "sequence"))
