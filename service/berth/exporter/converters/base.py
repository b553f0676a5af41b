"""What an export needs from whatever makes its graph."""

from dataclasses import dataclass
from typing import Protocol

from berth.backends.base import Feeds, Floats
from berth.exporter.onnx.builder import Graph
from berth.exporter.sources.tokenizer.saved import SavedTokenizer
from berth.exporter.task_config import Purpose
from berth.repository.manifest import Limits, Manifest

# These graphs hold a score for every pair of tokens, in every head: 3 GB at 8,192 tokens.
LONGEST_BY_DEFAULT = 1024


@dataclass(frozen=True)
class Description:
    architecture: str
    purpose: Purpose
    layout: str
    limits: Limits
    tokenizer: SavedTokenizer
    takes_segments: bool
    width: int
    """The size of the output's last axis."""
    must_ignore_padding: bool = False
    """Whether a graph that padding changes is at fault, and not merely to be served unpadded."""


class Original(Protocol):
    """The model as its own framework runs it, on the standard tensors."""

    def run(self, feeds: Feeds) -> Floats: ...


class Maker(Protocol):
    description: Description

    def build(self, manifest: Manifest, g: Graph) -> Graph:
        """Fill the empty graph `g`, whose class decides the precision."""

    def original(self) -> Original | None:
        """None if it cannot be run here."""
