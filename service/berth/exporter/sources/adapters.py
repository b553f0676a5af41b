"""Merges a peft LoRA adapter, and the head that was saved with it, into its base's weights."""

import json
import math
import re
import shutil
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator
from safetensors.numpy import save_file

from berth.errors import BerthError
from berth.exporter.sources import layout
from berth.exporter.sources.json_files import read_json
from berth.exporter.sources.weights import Weights
from berth.model.spec import Floats
from berth.tasks.heads import MASK

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
# These only chose what was trained, which the saved weights show, or go with a refused variant.
_IDLE = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("r", "rank_pattern", "lora_dropout", "eva_config", "inference_mode"),
    *("peft_version", "runtime_config", "megatron_core", "qalora_group_size"),
}
_FACTORS = re.compile(r"(.+)\.lora_(embedding_A|A\.weight)")
# LoRA's factors, and the spare copies of biases that peft saves.
_NOT_WHOLE = re.compile(r"\.(lora_|original_module\.|modules_to_save\.)")
_WORDS = re.compile(r"(word|tok)_embeddings\.weight$")
_OUTPUT_LAYERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


class Adapter(BaseModel):
    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: Literal["SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION"] | None = None
    auto_mapping: dict[str, str] | None = None
    modules_to_save: list[str] | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    # The other ways of starting change the base's weights too.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True

    @model_validator(mode="after")
    def _is_plain(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            if value and key not in _IDLE:
                raise ValueError(f"it sets {key}")
        return self

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter(folder: Path) -> Adapter | None:
    if not (path := folder / layout.ADAPTER).exists():
        return None
    try:
        return read_json(Adapter, path)
    except BerthError as error:
        raise BerthError(
            f"{error} Berth merges only plain LoRA adapters. {layout.MERGE}"
        ) from error


def merge(folder: Path, base: Path, merged: Path) -> None:
    """Write the whole checkpoint that `folder`'s adapter makes of `base`."""
    adapter = read_json(Adapter, folder / layout.ADAPTER)
    weights, own = Weights(base).read_all(), Weights(folder, files=WEIGHT_FILES).read_all()
    own = {re.sub(r"^base_model\.model\.|\.base_layer", "", name): w for name, w in own.items()}
    config = _config(adapter, folder if (folder / layout.CONFIG).exists() else base, own)
    # peft would change the table, and leave the decoder that is tied to it as it was.
    changed = [*(adapter.modules_to_save or ()), *(n for n in own if "lora_embedding" in n)]
    is_tied = config["architectures"][0].endswith(MASK.saved_as)
    if is_tied and (table := next((name for name in changed if "embed" in name), None)):
        raise BerthError(f"the adapter changes {table}, which is tied. {layout.MERGE}")
    # A checkpoint with a head puts a prefix before its encoder's names, and one without does not.
    spellings = {name.partition(".")[2]: name for name in weights} | {n: n for n in weights}

    def in_base(name: str) -> str:
        rest = name.partition(".")[2]
        return spellings.get(name) or (rest if rest in weights else name)

    weights |= {
        in_base(name): weight for name, weight in own.items() if not _NOT_WHOLE.search(name)
    }
    for match in filter(None, map(_FACTORS.fullmatch, own)):
        module, is_table = match[1], match[2] == "embedding_A"
        a, b = own[match[0]], own.get(f"{module}.lora_{match[2].replace('A', 'B')}")
        name = in_base(f"{module}.weight")
        if name not in weights and module == "pooler.dense":
            continue  # Of a bare encoder, whose embeddings never read it.
        try:
            change = np.matmul(b, a) * np.float32(adapter.scale(module, len(a)))  # type: ignore[arg-type]
            weights[name] = weights[name] + (change.T if is_table else change)
        except (KeyError, ValueError) as error:
            raise BerthError(
                f"the adapter's {module} does not fit its base, {base}. "
                f"Is that the right one? If so: {layout.MERGE}"
            ) from error

    # A base's pooling belongs to the adapter only if that has no head.
    has_modules = (folder / "modules.json").exists() or adapter.task_type in _CLASSES
    layout.check_served_whole(modules := folder if has_modules else base)
    _copy(modules, [*layout.MODULE_FILES, f"[0-9]_*/{layout.PICKLE}"], merged)
    _copy(folder if layout.has_tokenizer(folder) else base, layout.TOKENIZER_FILES, merged)
    (merged / layout.CONFIG).write_text(json.dumps(config), encoding="utf-8")
    save_file(weights, merged / layout.SAFETENSORS, metadata={"format": "pt"})


def _config(adapter: Adapter, folder: Path, own: dict[str, Floats]) -> dict[str, Any]:
    """peft records neither the head's size nor its labels."""
    config = layout.read_config(folder)
    before = (config.get("architectures") or [""])[0]
    after = (adapter.auto_mapping or {}).get("base_model_class", before)
    if ending := _CLASSES.get(adapter.task_type or ""):
        after = before if before.endswith(ending) else f"Peft{ending}"
    elif adapter.task_type:
        after = "PeftModel"  # The base's head has not seen the changed encoder.
    if table := next(filter(_WORDS.search, own), None):  # Tokens may have been added.
        config["vocab_size"] = len(own[table])
    outputs = next((len(own[name]) for name in _OUTPUT_LAYERS if name in own), None)
    if outputs and (after != before or outputs != len(config.get("id2label") or "01")):
        stale = ("num_labels", "label2id", "problem_type")
        config = {key: value for key, value in config.items() if key not in stale}
        config["id2label"] = {index: f"LABEL_{index}" for index in range(outputs)}
    return config | {"architectures": [after]}


def _copy(source: Path, patterns: list[str], target: Path) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
