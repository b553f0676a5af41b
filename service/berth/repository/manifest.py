"""`manifest.json`: all that a server needs to know about one version.

The format is permanent. New fields must be optional, since readers ignore those they do not know;
only a change of meaning raises `FORMAT`.
"""

import hashlib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, JsonValue, NonNegativeInt, PositiveInt, ValidationError

from berth.errors import BerthError, invalid
from berth.repository.layout import MANIFEST_FILE

FORMAT = 2
"""The newest format that this Berth reads. A version is written in the oldest that holds it."""
USUAL_ATTENTION_LENGTH = 4608
"""The `attention_length` of BERT-base."""


class TensorSpec(BaseModel):
    name: str
    dtype: Literal["int64", "float32"]
    shape: list[int | str]
    """Batch first. A name stands for a dynamic axis."""


class Source(BaseModel):
    id: str
    """A hub id, or a folder or file as the user wrote it."""
    revision: str
    """The hub commit, or `sha256:` and a digest of the model's files."""
    paths: list[str] = []
    """Where a folder or file was: its absolute path, and its path from the repository."""


class SpecialTokens(BaseModel):
    pad_id: int
    unknown_id: int | None = None
    mask_id: int | None = None

    def require_mask(self) -> int:
        if self.mask_id is None:
            raise BerthError("the tokenizer has no mask token. Set mask_token and save it again.")
        return self.mask_id


class Limits(BaseModel):
    max_length: int
    """The most tokens in a sequence, special tokens included."""
    fixed_length: int | None = None
    fixed_batch: int | None = None
    fixed_masks: int | None = None
    """Masks in one run. A row that has more takes several runs."""
    paddable: bool = True
    """Whether rows of different lengths may share a batch."""


class Tokenizing(BaseModel):
    """What tokenizer.json does not say about turning text into rows."""

    truncation_side: Literal["right", "left"] = "right"
    split_special_tokens: bool = False
    """Whether a special token typed in a text is read as ordinary characters."""
    prompt: str = ""
    """A cross-encoder's default prompt, which goes before the first text."""
    chat: list[str | tuple[int, bool]] | None = None
    """A chat template around the inputs, as `Template` in tokenization/chat.py describes it."""
    prompted_chat: list[str | tuple[int, bool]] | None = None
    """An embedder's chat template for a request that has a prompt."""
    dropped_id: int | None = None
    """A token that is taken out of every row, as model2vec does with the unknown token."""


class Side(BaseModel):
    """How a multi-vector model reads a query, or a document. Its marker is that side's prompt."""

    length: PositiveInt
    """The length at which the model's own library truncates, special tokens included."""
    skipped_ids: list[int] = []
    """Tokens, such as punctuation, that are read and give no vector."""


class Expansion(BaseModel):
    """ColBERT's query expansion: a short query is padded with tokens that give vectors too."""

    length: PositiveInt
    token_id: int
    attended: bool
    """Whether other tokens attend to the padding. If not, its `token_type_ids` are 1."""


class LateInteraction(BaseModel):
    """How a multi-vector model, such as ColBERT, reads its inputs."""

    query: Side
    document: Side
    expansion: Expansion | None = None


class Vectors(BaseModel):
    """What an embedding model's graph does not say."""

    normalized: bool = False
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    """A key of `prompts`."""
    similarity: str = "cosine"
    pooling: list[str] = []
    """The pooling modes, only for reporting to clients. Empty before Berth 0.3.0."""
    top_k: PositiveInt | None = None
    """The most terms in a sparse vector, unless a request says."""
    late_interaction: LateInteraction | None = None
    skips_prompt: bool = False
    """Whether pooling leaves out the prompt's tokens, whose `token_type_ids` are then 1."""
    routes: dict[str, NonNegativeInt] = {}
    """For a Router: maps each `input_type` to the equal part of the output that is its vector.

    The key "" is for a request that names no type.
    """

    @property
    def route_count(self) -> int:
        return max(self.routes.values(), default=0) + 1

    @property
    def marks_tokens(self) -> bool:
        """Whether `token_type_ids` says which tokens to skip, as model/spec.py describes."""
        expansion = self.late_interaction and self.late_interaction.expansion
        return self.skips_prompt or bool(expansion and not expansion.attended)

    @property
    def needs_format_2(self) -> bool:
        return bool(self.late_interaction or self.skips_prompt or self.routes)


class Spans(BaseModel):
    """How a GLiNER model's rows are made, and its spans are read."""

    max_width: PositiveInt
    """The most words in a span."""
    max_words: PositiveInt
    """The most words in a sequence, as the model was trained."""
    label_id: int
    """The token before each label."""
    separator_id: int
    """The token between the labels and the text."""
    reads_marker: bool
    """Whether `label_id` stands for its label. If not, the label's first token does."""


class Probe(BaseModel):
    """Inputs, and a sample of the output that they gave at export."""

    inputs: dict[str, list[list[int]]]
    indices: list[int]
    """Where `values` lie in the flattened output."""
    values: list[float]


class Check(BaseModel):
    """A check that export ran. All of them passed, or the version would not exist."""

    name: str
    measured: dict[str, JsonValue]


class Recheck(BaseModel):
    """An int8 copy beside the fp32 model. It answers first, and fp32 decides the close calls."""

    threshold: float = Field(ge=0, allow_inf_nan=False)
    """An input whose int8 margin, in logits, is below this runs again in fp32."""
    share: float = Field(ge=0, le=1)
    """The share of tokens that ran again in fp32 at export."""
    probes: list[Probe]
    checks: list[Check]
    """Like `probes`, these checks are of the int8 copy."""


class Manifest(BaseModel):
    format: int = 1
    exported_by: str
    created: int
    """Seconds since the Unix epoch."""
    source: Source
    settings: dict[str, JsonValue]
    """The export options that the user gave, by which a plan knows what is up to date."""
    staged: bool = False
    """Whether the version goes live only when promoted. Stored here, so that a copy keeps it."""
    configured: bool = False
    """Whether `berth configure` made this version from another version's files."""
    architecture: str
    task: str
    labels: list[str] = []
    multi_label: bool = False
    vectors: Vectors | None = None
    spans: Spans | None = None
    precision: str = "fp32"
    target: str = "onnx"
    layout: str = "unpadded"
    limits: Limits
    attention_length: PositiveInt = USUAL_ATTENTION_LENGTH
    """The sequence length at which attention costs as much as the rest of the model."""
    special_tokens: SpecialTokens
    tokenizing: Tokenizing = Tokenizing()
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    checksums: dict[str, str] = {}
    """SHA-256 of every other file in the version."""
    probes: list[Probe] = []
    fp32_probes: list[Probe] = []
    """For an fp16 or int8 embedder: its fp32 original's probes, for comparing versions."""
    checks: list[Check] = []
    recheck: Recheck | None = None
    defaults: dict[str, Any] = {}
    """The values of request options that a request leaves out."""
    prompts: dict[str, str] = {}
    """The named prompts that the owner stored, beside the checkpoint's own in `vectors`."""

    @property
    def all_prompts(self) -> dict[str, str]:
        return self.vectors.prompts | self.prompts if self.vectors else {}

    @property
    def late_interaction(self) -> LateInteraction | None:
        return self.vectors.late_interaction if self.vectors else None

    @property
    def has_output_per_sequence(self) -> bool:
        """Whether the model gives one output per sequence, and not one per token or mask."""
        return len(self.outputs[0].shape) == 2

    def storing(self, defaults: dict[str, Any], prompts: dict[str, str]) -> Self:
        """A copy with these defaults and prompts, in the oldest format that holds it."""
        # A reader of format 1 would ignore each of these, and give other answers.
        has_new_vectors = self.vectors and self.vectors.needs_format_2
        has_new_rows = self.spans or self.tokenizing.chat or self.tokenizing.dropped_id is not None
        needed = 2 if defaults or prompts or has_new_rows or has_new_vectors else 1
        return self.model_copy(update={"format": needed, "defaults": defaults, "prompts": prompts})

    def was_made_from(self, revision: str, settings: dict[str, JsonValue]) -> bool:
        """Whether exporting that revision with those options would give this version again.

        Never for a version from Berth 0.1.0, which misread some tokenizers and had no check of it.
        """
        is_checked = any(check.name == "tokenizer" for check in self.checks)
        return is_checked and (self.source.revision, self.settings) == (revision, settings)


class _AnyFormat(BaseModel):
    format: int


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    try:
        content = path.read_bytes()
        if (found := _AnyFormat.model_validate_json(content).format) > FORMAT:
            raise BerthError(
                f"{path} is in repository format {found}, and this Berth reads up to {FORMAT}. "
                "Upgrade Berth."
            )
        return Manifest.model_validate_json(content)
    except OSError as error:
        raise BerthError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        raise BerthError(f"{path} is damaged: {invalid(error)}") from error


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, with the checksums of the files that are already in `folder`."""
    checksums = {path.name: sha256(path) for path in sorted(folder.iterdir())}
    sealed = manifest.model_copy(update={"checksums": checksums})
    (folder / MANIFEST_FILE).write_bytes(render_manifest(sealed))


def render_manifest(manifest: Manifest) -> bytes:
    return f"{manifest.model_dump_json(indent=1)}\n".encode()


def verify_checksums(folder: Path, manifest: Manifest, only: list[str] | None = None) -> None:
    for name in only or manifest.checksums:
        path = folder / name
        if not path.is_file():
            raise BerthError(f"{path} is missing. Export the model again.")
        if sha256(path) != manifest.checksums.get(name):
            raise BerthError(f"{path} has changed since it was exported. Export the model again.")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
