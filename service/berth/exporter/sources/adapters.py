"""Merges a peft LoRA adapter, and the head that was saved with it, into a whole checkpoint."""

import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from berth.errors import BerthError
from berth.exporter.sources import layout
from berth.exporter.sources.adapter_config import WEIGHT_FILES, Adapter
from berth.exporter.sources.checkpoint import LABELS_ARE_LOST, parse_config
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.lora import Tensors, apply_adapter, tied
from berth.exporter.sources.sentence_config import is_splade
from berth.exporter.sources.weights import FROM_ADAPTER, Weights
from berth.extras import require_torch
from berth.model.families import FAMILIES
from berth.model.spec import Floats
from berth.tasks import heads

_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_WORDS = re.compile(r"((word|tok)_embeddings|embed_tokens)\.weight$")
_OUTPUT_LAYERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


def merge(folder: Path, base: Path, merged: Path) -> None:
    """Applies the adapter in `folder` to `base`, and writes the full checkpoint to `merged`."""
    adapter = read_json(Adapter, folder / layout.ADAPTER)
    own, weights, prefix = _read_tensors(folder, base)
    config = _config(adapter, folder, base, own)
    # The base's pooling is kept only if the adapter has no head and no modules of its own.
    has_modules = (folder / layout.MODULES).exists() or adapter.task_type in _CLASSES
    stack = layout.check_served_whole(modules := folder if has_modules else base)
    if stack and stack.routes:
        raise BerthError(f"Berth cannot apply an adapter to a model with a Router. {layout.MERGE}")
    # peft would change the embedding table, but not the decoder that is tied to it.
    changed = [*(adapter.modules_to_save or ()), *(n for n in own if "lora_embedding" in n)]
    has_decoder = config["architectures"][0].endswith(heads.MASK.saved_as) or is_splade(modules)
    if has_decoder and (table := next((name for name in changed if "embed" in name), None)):
        raise tied(table)
    weights = apply_adapter(adapter, own, weights, prefix)

    _copy(modules, [*layout.MODULE_FILES, f"[0-9]_*/{layout.PICKLE}"], merged)
    _copy(folder if layout.has_tokenizer(folder) else base, layout.TOKENIZER_FILES, merged)
    (merged / layout.CONFIG).write_text(json.dumps(config), encoding="utf-8")
    save_file(weights, merged / layout.SAFETENSORS, metadata={"format": "pt"})


def _read_tensors(folder: Path, base: Path) -> tuple[Tensors, Tensors, str]:
    """Returns the adapter's tensors, the base's, and the prefix removed from their names."""
    config = parse_config(base)
    family = FAMILIES.get(config.model_type)
    prefixes = family.prefix if family else _traced_prefix(config)
    weights, own, prefix = Weights(base, prefixes).read_all(), {}, ""
    for stored, tensor in Weights(folder, files=WEIGHT_FILES).read_all().items():
        name = re.sub(r"^base_model\.model\.|\.base_layer", "", stored)
        if found := re.match(rf"({prefixes})\.", name):
            prefix, name = found[0], name[found.end() :]
        own[name] = tensor
    # An adapter that was trained in transformers uses its in-memory names, so rename the base's
    # weights to match. One that was trained with a publisher's own code uses the names on disk.
    if family and all(family.names_in_memory(name) == [name] for name in own):
        weights = {
            new: part
            for name, weight in weights.items()
            for new, part in _split(weight, family.names_in_memory(name))
        }
    return own, weights, prefix


def _split(weight: Floats, names: list[str]) -> Iterable[tuple[str, Floats]]:
    return zip(names, np.array_split(np.atleast_1d(weight), len(names)), strict=True)


def _traced_prefix(config: Any) -> str:
    require_torch(f"the architecture is {config.model_type}")
    from berth.exporter.sources.torch_models import empty_encoder

    return str(empty_encoder(config).base_model_prefix)


def _config(adapter: Adapter, folder: Path, base: Path, own: Tensors) -> dict[str, Any]:
    """config.json of the trained model. peft records neither the head's size nor its labels."""
    # The trained model's config has its labels, but still names the class of the base.
    is_own = folder != base and (folder / layout.CONFIG).exists()
    config = layout.read_config(folder if is_own else base)
    before = (config.get("architectures") or [""])[0]
    after = (adapter.auto_mapping or {}).get("base_model_class", before)
    if ending := _CLASSES.get(adapter.task_type or ""):
        after = before if before.endswith(ending) else f"Peft{ending}"
    elif before.endswith("ForCausalLM"):
        after = before  # This class selects last-token pooling, or yes/no scoring.
    elif adapter.task_type:
        after = "PeftModel"  # The base's head was not trained on the changed encoder.
    if table := next(filter(_WORDS.search, own), None):  # Tokens may have been added.
        config["vocab_size"] = len(own[table])
    outputs = next((len(own[name]) for name in _OUTPUT_LAYERS if name in own), None)
    is_for_another_head = after != before and not is_own
    if outputs and (is_for_another_head or outputs != _label_count(config)):
        stale = ("num_labels", "label2id", "problem_type")
        config = {key: value for key, value in config.items() if key not in stale}
        config["id2label"] = {index: f"LABEL_{index}" for index in range(outputs)}
        config[LABELS_ARE_LOST] = True
    return config | {"architectures": [after], FROM_ADAPTER: True}


def _label_count(config: dict[str, Any]) -> int:
    """The number of labels. transformers omits id2label when it has the default two."""
    return len(config.get("id2label") or ()) or config.get("num_labels") or 2


def _copy(source: Path, patterns: list[str], target: Path) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
