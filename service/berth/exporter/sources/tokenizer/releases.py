"""What transformers 4 did with a tokenizer's files, where transformers 5 does something else."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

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
_ADD_BOS_AND_EOS = {"CodeLlamaTokenizer", "GemmaTokenizer", "LlamaTokenizer"}


Release = tuple[int, ...]


def saving_release(stated: object) -> Release:
    """Parses `transformers_version` from config.json.

    Early releases wrote none, and count as 4.0.
    """
    match = re.match(r"(\d+)\.(\d+)", str(stated))
    return tuple(map(int, match.groups())) if match else (4, 0)


def apply_overrides(
    tokenizer: Tokenizer, kind: Any, settings: Mapping[str, Any], release: Release
) -> None:
    """Applies the overrides that transformers took from the class and tokenizer_config.json."""
    normalizer = tokenizer.normalizer
    if kind.model is models.WordPiece and isinstance(normalizer, normalizers.BertNormalizer):
        normalizer.lowercase = bool(settings.get("do_lower_case", True))
        normalizer.strip_accents = settings.get("strip_accents")
        normalizer.handle_chinese_chars = bool(settings.get("tokenize_chinese_chars", True))

    # From 4.48 until 5, every class applied add_prefix_space, and not only the byte-level ones.
    applies = kind.model is models.BPE or (4, 48) <= release < (5,)
    if applies and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        prefix_space = bool(settings.get("add_prefix_space"))
        tokenizer.pre_tokenizer.add_prefix_space = prefix_space
        # Otherwise the first token's offset would be one character out.
        if isinstance(tokenizer.post_processor, processors.RobertaProcessing):
            tokenizer.post_processor.add_prefix_space = prefix_space


def restore_bos_and_eos(saved: Any, kind: Any, settings: Mapping[str, Any]) -> None:
    """Adds the BOS and EOS tokens that the settings ask for, as transformers 4 did.

    Some decoders' tokenizer classes added them whatever tokenizer.json said. e5-mistral relies on
    this for the end token that it pools.
    """
    # Only transformers 5 writes `backend`, and it keeps these tokens in tokenizer.json alone.
    if kind.__name__ not in _ADD_BOS_AND_EOS or "backend" in settings:
        return
    before = [saved.bos_token] if settings.get("add_bos_token", True) and saved.bos_token else []
    after = [saved.eos_token] if settings.get("add_eos_token") and saved.eos_token else []
    single = [*before, "$A", *after]
    saved.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=single,
        pair=single + [f"{piece}:1" for piece in (*before, "$B", *after)],
        special_tokens=[(name, saved.convert_tokens_to_ids(name)) for name in {*before, *after}],
    )


def restore_class_defaults(saved: Any, settings: Mapping[str, Any]) -> None:
    """Restores transformers 4's defaults for a byte-level tokenizer built from vocabulary files."""
    tokenizer, mask = saved.backend_tokenizer, saved.mask_token
    if not isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        return
    if mask and "added_tokens_decoder" not in settings:  # It takes the space before it.
        tokenizer.add_special_tokens([AddedToken(mask, lstrip=True, normalized=False)])
    if type(saved).__name__ == "DebertaTokenizer":
        tokenizer.post_processor = processors.BertProcessing(
            (saved.sep_token, saved.sep_token_id), (saved.cls_token, saved.cls_token_id)
        )


def gives_token_types(saved: SavedTokenizer, config: Any, *, pairs: bool) -> bool:
    """Whether the release that saved the model gave it segment ids, for texts or for pairs."""
    if SEGMENTS in saved.reference.model_input_names:
        return True
    is_stated = "model_input_names" in saved.reference.init_kwargs
    is_lost = saved.class_name in _LOST_SEGMENTS or (
        saved.class_name == "TokenizersBackend" and hasattr(config, "type_vocab_size")
    )
    if is_stated or not (is_lost and saved.marks_token_types(pairs=pairs)):
        return False
    if saving_release(config.transformers_version) < (5,):
        logger.warning(
            "transformers 5 gives this model no segment ids. "
            "Berth gives them, as did the earlier release that saved it."
        )
        return True
    logger.warning(
        "transformers 4 gave such a model segment ids. Berth gives none, like transformers %s, "
        "which saved it. If it was trained with them, list %s under model_input_names in %s.",
        *(config.transformers_version, SEGMENTS, TOKENIZER_SETTINGS),
    )
    return False
