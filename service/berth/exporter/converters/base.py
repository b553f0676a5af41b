"""What an export needs from whatever makes its graph."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from berth.backends.base import Feeds, Floats
from berth.exporter.sources.tokenizer.saved import SavedTokenizer
from berth.exporter.task_config import TaskConfig
from berth.model.quantize import Quantization
from berth.repository.manifest import USUAL_ATTENTION_LENGTH, Limits, Manifest, Spans

# Others' graphs hold a score for every pair of tokens, in every head: 3 GB at 8,192 tokens.
LONGEST_BY_DEFAULT = 1024


@dataclass(frozen=True)
class ModelInfo:
    architecture: str
    config: TaskConfig
    limits: Limits
    tokenizer: SavedTokenizer
    takes_token_types: bool
    layout: str = "padded"
    must_ignore_padding: bool = False
    """Whether a graph that padding changes is at fault, and not merely to be served unpadded."""
    attention_length: int = USUAL_ATTENTION_LENGTH
    longest_checked: int | None = None
    """Where the longest row would take too long to run at export."""
    spans: Spans | None = None


class Original(Protocol):
    """The model as its own framework runs it, on the standard tensors."""

    def run(self, feeds: Feeds) -> Floats: ...


class Converter(Protocol):
    info: ModelInfo

    def write(
        self,
        folder: Path,
        manifest: Manifest,
        quantization: Quantization | None = None,
        *,
        calibrating: bool = False,
    ) -> None:
        """Put the graph and its weights in `folder`."""

    def original(self) -> Original | None:
        """None if it cannot be run here."""
