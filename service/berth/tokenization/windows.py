"""Splits token sequences that are too long for the model into windows.

The tokenizer library's own overflow is not used: some releases drop windows, and it panics when
the stride does not fit.
"""

from collections.abc import Iterator, Sequence


def sliding(count: int, size: int, overlap: int) -> Iterator[slice]:
    """Windows of at most `size` that cover `count` tokens. An empty text has one empty window."""
    step = size - overlap
    for start in range(0, max(count - overlap, 1), step):
        yield slice(start, min(start + size, count))


def around(positions: Sequence[int], count: int, size: int) -> Iterator[tuple[slice, list[int]]]:
    """Windows of `size`, each with the run of ascending `positions` that it is centred on."""
    # A run spans at most half a window, which leaves each place context on both sides.
    reach = count if count <= size else size // 2
    runs: list[list[int]] = []
    for position in positions:
        if runs and position - runs[-1][0] < reach:
            runs[-1].append(position)
        else:
            runs.append([position])
    for run in runs:
        centred = (run[0] + run[-1] + 1 - size) // 2
        start = max(0, min(centred, count - size))
        yield slice(start, min(start + size, count)), run
