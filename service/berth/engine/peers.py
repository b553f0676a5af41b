"""What an engine shares with the other workers of its server. By default there are none."""

from collections.abc import Callable, Mapping, MutableSequence
from dataclasses import dataclass, field

from berth.repository.releases import Release


@dataclass(frozen=True)
class Tally:
    """A total, of which each worker writes only its own part."""

    parts: MutableSequence[int] = field(default_factory=lambda: [0])
    index: int = 0

    @property
    def others(self) -> int:
        return sum(part for index, part in enumerate(self.parts) if index != self.index)

    def publish(self, own: int) -> None:
        self.parts[self.index] = own


@dataclass(frozen=True)
class Peers:
    workers: int = 1
    body_bytes: Tally = field(default_factory=Tally)
    reply_bytes: Tally = field(default_factory=Tally)
    connections: Tally = field(default_factory=Tally)
    serving: Mapping[str, Release] | None = None
    """The versions that the others serve, for a worker that joins them."""
    open_shared: Callable[[str, str], int] | None = None
    """By a version's fingerprint and a name: a file in memory that is the same for all."""
    scrape: Callable[[], bytes] | None = None
    """The metrics of all."""
