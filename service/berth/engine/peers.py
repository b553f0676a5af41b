"""What an engine shares with the other workers of its server. By default there are none."""

from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field

from berth.registry.reconciler import Link


@dataclass(frozen=True)
class SharedCounter:
    """A counter summed over all workers. Each worker writes only its own part."""

    parts: MutableSequence[int] = field(default_factory=lambda: [0])
    index: int = 0

    @property
    def others(self) -> int:
        return sum(part for index, part in enumerate(self.parts) if index != self.index)

    def publish(self, own: int) -> None:
        self.parts[self.index] = own


@dataclass(frozen=True)
class Peers:
    """The counters of server-wide limits, and the calls to the supervisor."""

    workers: int = 1
    body_bytes: SharedCounter = field(default_factory=SharedCounter)
    reply_bytes: SharedCounter = field(default_factory=SharedCounter)
    connections: SharedCounter = field(default_factory=SharedCounter)
    link: Link | None = None
    """The link to the supervisor's controller, which decides the versions of all workers."""
    open_shared: Callable[[str, str], int] | None = None
    """Opens the shared-memory file for a version's weights, by its fingerprint and a name."""
    scrape: Callable[[], bytes] | None = None
    """Returns the merged metrics of all workers."""
