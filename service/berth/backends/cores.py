"""How many cores Berth may use."""

import loky


def usable_cores() -> int:
    """The machine's cores, less what affinity and the container's CPU quota take away."""
    return int(loky.cpu_count())
