"""What a section measured, kept as JSON so that sections can be run apart and reported together."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter


@dataclass(frozen=True)
class Round:
    seconds: float
    latencies: list[float]


@dataclass
class Standing:
    """One contender on one load."""

    name: str
    precision: str
    is_peer: bool
    rounds: dict[int, list[Round]] = field(default_factory=dict)
    """By number of clients."""
    agreement: float | None = None
    """With stock ONNX in fp32."""
    agreement_with_berth: float | None = None
    """With Berth in fp32, whose windows and spans are not quite the peers'."""

    def rates(self, clients: int) -> list[float]:
        return [len(each.latencies) / each.seconds for each in self.rounds[clients]]

    def milliseconds(self, clients: int, percentile: int = 50) -> list[float]:
        return [1000 * np.percentile(each.latencies, percentile) for each in self.rounds[clients]]


_STANDINGS = TypeAdapter(list[Standing])


def save(folder: Path, section: str, standings: list[Standing]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{section}.json").write_bytes(_STANDINGS.dump_json(standings))


def saved(folder: Path, sections: list[str]) -> dict[str, list[Standing]]:
    paths = {section: folder / f"{section}.json" for section in sections}
    return {
        section: _STANDINGS.validate_json(path.read_bytes())
        for section, path in paths.items()
        if path.exists()
    }
