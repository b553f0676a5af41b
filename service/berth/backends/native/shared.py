"""One copy of a plan's weights for all the workers of a server."""

import mmap
import os

import numpy as np

from berth.model.spec import Array

# A packed layer may be several times its size in the file: widened, padded, or tied to a table.
_ROOM_FACTOR, _LEAST_ROOM = 4, 64 * 1024 * 1024
_CACHE_LINE = 64


class SharedArrays:
    """Copies arrays into a memory file that workers share.

    Every worker writes the same arrays in the same order, so a repeated write changes nothing.
    """

    def __init__(self, descriptor: int, stored_bytes: int) -> None:
        self._file = os.fdopen(descriptor, "r+b")
        room = _ROOM_FACTOR * stored_bytes + _LEAST_ROOM  # What is never written takes no memory.
        self._file.truncate(room)
        self._memory, self._used = mmap.mmap(descriptor, room, access=mmap.ACCESS_READ), 0

    def keep(self, array: Array) -> Array:
        start = self._used
        if start + array.nbytes > len(self._memory):
            return array.copy()
        self._used += array.nbytes + -array.nbytes % _CACHE_LINE
        # Not seek and write: the workers' descriptors share one position.
        content, written = array.ravel().view(np.uint8), 0
        while written < len(content):  # Linux writes at most 2 GB in a call.
            written += os.pwrite(self._file.fileno(), content[written:].data, start + written)
        return np.frombuffer(self._memory, array.dtype, array.size, start).reshape(array.shape)

    def close(self) -> None:
        """Closes the file. The arrays stay valid."""
        self._file.close()
