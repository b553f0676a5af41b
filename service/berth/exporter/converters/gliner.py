"""Berth's own graph for a GLiNER span model."""

from typing import Any

from berth.errors import BerthError
from berth.exporter.converters.base import ModelInfo, Original
from berth.exporter.converters.direct import Direct, longest_checked
from berth.exporter.sources.checkpoint import Checkpoint, config_of
from berth.exporter.sources.gliner import GlinerConfig, check_backbone, read_gliner_config
from berth.exporter.sources.layout import has_tokenizer, read_config
from berth.exporter.sources.locating import Located
from berth.exporter.sources.tokenizer.given import open_tokenizer
from berth.exporter.sources.tokenizer.reading import read_tokenizer
from berth.exporter.sources.tokenizer.saved import SavedTokenizer
from berth.exporter.sources.weights import Weights
from berth.exporter.task_config import TaskConfig, TaskOptions, check_max_length
from berth.extras import is_installed
from berth.model.cost import attention_length
from berth.model.families import FAMILIES
from berth.model.gliner import gliner_encoder, output_width
from berth.repository.manifest import Limits, Spans
from berth.tasks.gliner import GlinerEntities

_ENCODER_PREFIX = r"token_rep_layer\.bert_layer\.model"
# Room for the 384 words that most GLiNER models were trained on, plus a hundred labels.
_USUAL_LENGTH = 2048


class Gliner(Direct):
    def __init__(self, found: Located, options: TaskOptions, casing: str | None) -> None:
        _check_options(options)
        self._settings = settings = read_gliner_config(found.path)
        self._checkpoint = checkpoint = _open(found, settings, casing)
        assert checkpoint.family
        shape = settings.hidden_size, settings.num_rnn_layers, settings.span_mode
        self._encoder = gliner_encoder(checkpoint.family, *shape)
        checkpoint.refuse_unread()
        check_max_length(options.max_length, checkpoint.max_length)
        length = options.max_length or min(_USUAL_LENGTH, checkpoint.max_length)
        width = output_width(settings.hidden_size, settings.span_mode)
        ids = checkpoint.tokenizer.reference.get_vocab()
        self.info = ModelInfo(
            f"gliner {checkpoint.config.model_type}",
            TaskConfig(GlinerEntities, [], False, length, width),
            Limits(max_length=length),
            checkpoint.tokenizer,
            takes_token_types=True,
            layout="unpadded",
            must_ignore_padding=True,
            attention_length=attention_length(self._encoder),
            longest_checked=longest_checked(self._encoder),
            spans=Spans(
                max_width=settings.max_width,
                max_words=settings.max_len,
                label_id=ids[settings.ent_token],
                separator_id=ids[settings.sep_token],
                reads_marker=settings.embed_ent_token,
            ),
        )

    def original(self) -> Original | None:
        if not is_installed("torch"):
            return None
        from berth.exporter.checks.gliner_reference import TorchGliner

        return TorchGliner(self._checkpoint, self._settings)


def _check_options(options: TaskOptions) -> None:
    if options.task not in (None, GlinerEntities.name):
        raise BerthError(
            f"this is a GLiNER model, which cannot do {options.task}. Leave out --task."
        )
    if options.labels or options.multi_label:
        raise BerthError(
            "a GLiNER model takes its labels from each request. To store some, give "
            """--default 'labels=["person", "email"]'."""
        )


def _open(found: Located, settings: GlinerConfig, casing: str | None) -> Checkpoint:
    """The encoder inside the model. `found.base` has whatever the model's own folder lacks."""
    folder, base = found.path, found.base or found.path
    config = config_of(settings.encoder_config or read_config(base), "the encoder's config")
    check_backbone(config.model_type)
    family = FAMILIES[config.model_type]
    if reason := family.why_unsupported(config):
        raise BerthError(f"Berth cannot serve this GLiNER's encoder, since {reason}.")
    if found.tokenizer:
        tokenizer = open_tokenizer(found.tokenizer, casing, config)
    else:
        tokenizer = read_tokenizer(folder if has_tokenizer(folder) else base, config)
    tokenizer = _with_markers(tokenizer, settings, config)
    weights = Weights(folder, _ENCODER_PREFIX)
    return Checkpoint(folder, config, weights, tokenizer, family(config, weights), None)


def _with_markers(saved: SavedTokenizer, settings: GlinerConfig, config: Any) -> SavedTokenizer:
    """Adds the tokens that early models leave to the gliner package, and resizes `config`."""
    reference = saved.reference
    if -1 in (settings.class_token_index, settings.vocab_size):
        reference.add_tokens(
            ["[FLERT]", settings.ent_token, settings.sep_token], special_tokens=True
        )
        config.vocab_size = len(reference)
    elif not settings.encoder_config:
        config.vocab_size = settings.vocab_size
    ids = reference.get_vocab()
    has_markers = {settings.ent_token, settings.sep_token} <= ids.keys()
    if not has_markers or settings.class_token_index not in (-1, ids[settings.ent_token]):
        raise BerthError(
            f"the tokenizer does not have {settings.ent_token} and {settings.sep_token} where "
            "gliner_config.json expects them. Give --tokenizer the model's own tokenizer."
        )
    if max(ids.values()) >= config.vocab_size:
        raise BerthError(f"the tokenizer has more tokens than the model's {config.vocab_size}.")
    return SavedTokenizer.of(reference, saved.class_name, rebuilds_alike=saved.rebuilds_alike)
