"""Loads a tokenizer as the transformers release that trained the model did.

transformers 5 takes only the vocabulary from tokenizer.json, and rebuilds the rest from the
tokenizer's class. Berth loads the file as it is, and warns if the rebuilt tokenizer differs.
"""

import logging
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from berth.errors import BerthError, clip, first_line
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.layout import CONFIG, TOKENIZER, TOKENIZER_SETTINGS
from berth.exporter.sources.tokenizer.comparing import (
    check_against_sentencepiece,
    first_difference,
    read_samples,
)
from berth.exporter.sources.tokenizer.releases import (
    Release,
    apply_overrides,
    restore_bos_and_eos,
    restore_class_defaults,
    saving_release,
)
from berth.exporter.sources.tokenizer.saved import SavedTokenizer
from berth.tokenization.tokenizer import drop_training_settings

logger = logging.getLogger(__name__)

_GENERIC: Any = transformers.TokenizersBackend
_TODAY = f"transformers {transformers.__version__}"
_TOOK_THE_FILE = f"Berth uses {TOKENIZER}, which the model was saved with."
# For a special token that no file names.
_USUAL_NAMES = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "mask_token": ("[MASK]", "<mask>"),
    "cls_token": (),
    "sep_token": (),
}
# Settings that the fast tokenizers ignore, with the values that change nothing.
_PYTHON_ONLY: dict[str, tuple[object, ...]] = {
    "do_basic_tokenize": (None, True),
    "never_split": (None, []),
}

_Settings = dict[str, Any]


def read_tokenizer(
    folder: Path, config: Any = None, kind: Any = transformers.AutoTokenizer, **given: Any
) -> SavedTokenizer:
    """Loads the tokenizer in `folder`.

    `config` is the model's config. `given` overrides the settings of a rebuilt tokenizer.
    """
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    settings = read_json(_Settings, folder / TOKENIZER_SETTINGS, absent="{}")
    if settings.get("auto_map"):
        raise BerthError("the tokenizer needs code of its own (auto_map), which Berth never runs.")
    if config is not None and kind is transformers.AutoTokenizer:
        # transformers would read a config.json with an auto_map as it is, and may reject it.
        path = folder / CONFIG
        if not path.exists() or read_json(_Settings, path).get("auto_map"):
            given["config"] = config
    stated = vars(config) if config else read_json(_Settings, folder / CONFIG, absent="{}")
    release = saving_release(stated.get("transformers_version"))
    if (folder / TOKENIZER).exists():
        return _from_file(folder, _declared_class(settings, stated), kind, settings, given, release)
    return _from_vocabulary_files(folder, kind, settings, given, release)


def _from_file(
    folder: Path, declared: Any, kind: Any, settings: _Settings, given: _Settings, release: Release
) -> SavedTokenizer:
    saved, rebuilt = _load(folder, _GENERIC), _rebuild(folder, kind, given)
    kind = declared or type(saved if rebuilt is None else rebuilt)
    _name_special_tokens(saved, rebuilt)
    saved.model_input_names = settings.get("model_input_names", kind.model_input_names)

    as_saved = read_samples(saved, saved.sep_token)
    if settings:
        apply_overrides(saved.backend_tokenizer, kind, settings, release)
        if release < (5,):
            restore_bos_and_eos(saved, kind, settings)
    ours = read_samples(saved, saved.sep_token)
    if difference := first_difference(ours, as_saved):
        logger.warning(
            "%s reads %r as %s, and with the settings in %s as %s. "
            "Berth uses those settings, as transformers does.",
            *(TOKENIZER, difference[0].text, difference[1], TOKENIZER_SETTINGS, difference[0]),
        )
    if rebuilt is None:
        return SavedTokenizer.of(saved, kind.__name__, rebuilds_alike=False)
    if difference := first_difference(ours, read_samples(rebuilt, saved.sep_token)):
        logger.warning(
            "%s rebuilds this tokenizer as a %s, and reads %r as %s. %s reads it as %s. %s",
            *(_TODAY, type(rebuilt).__name__, difference[0].text, difference[1]),
            *(TOKENIZER, difference[0], _TOOK_THE_FILE),
        )
    return SavedTokenizer.of(saved, kind.__name__, rebuilds_alike=difference is None)


def _from_vocabulary_files(
    folder: Path, kind: Any, settings: _Settings, given: _Settings, release: Release
) -> SavedTokenizer:
    """Loads a tokenizer with no tokenizer.json, as transformers' slow tokenizers save it."""
    for key, plain in _PYTHON_ONLY.items():
        if settings.get(key) not in plain:
            raise BerthError(
                f"{TOKENIZER_SETTINGS} sets {key}, which only transformers' Python tokenizers "
                "honour. If the model was trained with a fast tokenizer, remove it."
            )
    if pieces := release < (5,) and min(folder.glob("*.model"), default=None):
        given["add_prefix_space"] = True  # SentencePiece added it, whatever the settings said.
    saved = _load(folder, kind, **given)
    _check_is_fast(type(saved))
    # Given the wrong files, transformers makes a tokenizer that knows only its special tokens.
    if not saved.get_vocab().keys() - {*saved.all_special_tokens, *saved.get_added_vocab(), "▁"}:
        raise BerthError(
            f"{folder} has no tokenizer that a {type(saved).__name__} can read. "
            "Give --tokenizer a hub id, a folder or a vocab.txt."
        )
    if pieces:
        check_against_sentencepiece(saved, pieces)
    rebuilt = read_samples(saved, saved.mask_token)
    if release < (5,):
        restore_class_defaults(saved, settings)
    if difference := first_difference(read_samples(saved, saved.mask_token), rebuilt):
        logger.warning(
            "%s reads %r as %s. Berth reads it as %s, like transformers 4.",
            *(_TODAY, difference[0].text, difference[1], difference[0]),
        )
    return SavedTokenizer.of(saved, type(saved).__name__, rebuilds_alike=difference is None)


def _declared_class(settings: _Settings, config: _Settings) -> Any:
    if not (name := settings.get("tokenizer_class") or config.get("tokenizer_class")):
        return None
    kind: Any = tokenizer_class_from_name(str(name))
    if kind is None:
        logger.warning("%s has no tokenizer_class %r. %s", _TODAY, clip(str(name)), _TOOK_THE_FILE)
    if kind in (None, transformers.PythonBackend):
        return _GENERIC
    _check_is_fast(kind)
    return kind


def _check_is_fast(kind: Any) -> None:
    # RoFormer's splits words with Jieba, which its tokenizer.json leaves out.
    if not issubclass(kind, _GENERIC) or kind.__name__ == "RoFormerTokenizer":
        raise BerthError(
            f"{kind.__name__} runs only in Python, and Berth needs a tokenizer "
            "that can be saved as tokenizer.json."
        )


def _load(folder: Path, kind: Any, **given: Any) -> Any:
    try:
        saved = kind.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, **given
        )
    except Exception as error:
        raise BerthError(
            f"the tokenizer in {folder} cannot be read: {first_line(error)}"
        ) from error
    if isinstance(saved, _GENERIC):
        drop_training_settings(saved.backend_tokenizer)
    return saved


def _rebuild(folder: Path, kind: Any, given: _Settings) -> Any:
    """Loads the tokenizer as transformers 5 would. None if its class cannot hold the vocabulary."""
    try:
        rebuilt = _load(folder, kind, **given)
    except BerthError as error:
        if isinstance(error.__cause__, ImportError):  # It has a step that only Python can run.
            raise
        logger.warning("%s cannot rebuild this tokenizer. %s", _TODAY, _TOOK_THE_FILE)
        return None
    _check_is_fast(type(rebuilt))
    return rebuilt


def _name_special_tokens(saved: Any, rebuilt: Any) -> None:
    """Sets the special tokens that old configs leave to the tokenizer class's defaults."""
    backend = saved.backend_tokenizer
    for role, usual in _USUAL_NAMES.items():
        names = (getattr(rebuilt, role, None), *usual)
        name = next(
            (name for name in names if name and backend.token_to_id(name) is not None), None
        )
        if name and not getattr(saved, role):
            setattr(saved, role, name)
            if name not in saved.get_added_vocab():
                saved.add_tokens([name], special_tokens=True)
