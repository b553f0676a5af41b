"""The interface between an export and the converter that writes its graph."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from berth.backends.base import Feeds, Floats
from berth.exporter.sources.tokenizer.saved import SavedTokenizer
from berth.exporter.task_config import TaskConfig
from berth.model.quantize import Quantization
from berth.repository.manifest import USUAL_ATTENTION_LENGTH, Limits, Manifest, Spans

# The default length limit of traced and imported graphs. They hold an attention score for every
# pair of tokens in every head, which takes 3 GB at 8,192 tokens.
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
    """Whether export fails if padding changes the output. If not, the model is served unpadded."""
    attention_length: int = USUAL_ATTENTION_LENGTH
    longest_checked: int | None = None
    """The longest sequence that export's checks run, where the full length would take too long."""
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
        """Returns the reference model to compare with, or None if it cannot run here."""
