"""What transformers 4 did with a tokenizer's files, where transformers 5 does something else."""

import logging
from collections.abc import Mapping
from typing import Any

from packaging.version import InvalidVersion, Version
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from berth.errors import BerthError
from berth.exporter.sources.layout import TOKENIZER_SETTINGS
from berth.exporter.sources.tokenizer.saved import SEGMENTS, SavedTokenizer

logger = logging.getLogger(__name__)

# transformers 4 gave segment ids unless a class said otherwise. In 5, these no longer do.
_LOST_SEGMENTS = {
    "AlbertTokenizer",
    "FunnelTokenizer",
    "RemBertTokenizer",
    "XLNetTokenizer",
}


def saving_release(config: Any) -> Version:
    """The transformers that saved the model. Early releases did not record themselves."""
    try:
        return Version(str(getattr(config, "transformers_version", None) or "4"))
    except InvalidVersion as error:
        raise BerthError("transformers_version in config.json is not a version.") from error


def apply_overrides(
    tokenizer: Tokenizer, kind: Any, settings: Mapping[str, Any], release: Version
) -> None:
    """Change a tokenizer.json as loading it did, by its class and its tokenizer_config.json."""
    normalizer = tokenizer.normalizer
    if kind.model is models.WordPiece and isinstance(normalizer, normalizers.BertNormalizer):
        normalizer.lowercase = bool(settings.get("do_lower_case", True))
        normalizer.strip_accents = settings.get("strip_accents")
        normalizer.handle_chinese_chars = bool(settings.get("tokenize_chinese_chars", True))

    # From 4.48 until 5, every class applied add_prefix_space, and not only the byte-level ones.
    applies = kind.model is models.BPE or (4, 48) <= release.release < (5,)
    if applies and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        prefix_space = bool(settings.get("add_prefix_space"))
        tokenizer.pre_tokenizer.add_prefix_space = prefix_space
        # Otherwise the first token's offset would be one character out.
        if isinstance(tokenizer.post_processor, processors.RobertaProcessing):
            tokenizer.post_processor.add_prefix_space = prefix_space


def gives_segments(saved: SavedTokenizer, config: Any, *, pairs: bool) -> bool:
    """Whether the release that saved the model gave it segment ids, for texts or for pairs."""
    if SEGMENTS in saved.reference.model_input_names:
        return True
    is_stated = "model_input_names" in saved.reference.init_kwargs
    is_lost = saved.class_name in _LOST_SEGMENTS or (
        saved.class_name == "TokenizersBackend" and hasattr(config, "type_vocab_size")
    )
    if is_stated or not (is_lost and saved.marks_segments(pairs=pairs)):
        return False
    if (release := saving_release(config)).major < 5:
        logger.warning(
            "transformers 5 gives this model no segment ids. "
            "Berth gives them, as did the earlier release that saved it."
        )
        return True
    logger.warning(
        "transformers 4 gave such a model segment ids. Berth gives none, like transformers %s, "
        "which saved it. If it was trained with them, list %s under model_input_names in %s.",
        *(release, SEGMENTS, TOKENIZER_SETTINGS),
    )
    return False
