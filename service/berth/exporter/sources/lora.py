"""Merges a LoRA adapter's tensors into its base. Refuses an adapter that does not fully apply."""

import re

import numpy as np

from berth.errors import BerthError
from berth.exporter.sources.adapter_config import Adapter
from berth.exporter.sources.layout import ADAPTER, MERGE
from berth.model.spec import Floats

Tensors = dict[str, Floats]

_FACTOR_A = re.compile(r"(.+)\.lora_(embedding_A|A\.weight)")
# With trained biases, peft saves those of a whole module three times.
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save(\.\w+)?)(?=\.)")
_IN_ENCODER = re.compile(r"^embeddings\.|\.\d+\.")


def apply_adapter(adapter: Adapter, own: Tensors, base: Tensors, prefix: str) -> Tensors:
    """Returns the merged weights. `own` are the adapter's tensors. Names are without `prefix`."""
    factors, whole = _sort(own)
    if not factors:
        raise BerthError(
            "the adapter's file has no LoRA tensors, so it would change nothing. With DeepSpeed or "
            "FSDP, gather the weights first. Then save it again with peft's save_pretrained."
        )
    # Drop the base's copy of each fully trained module. If the adapter lacks that module too, it
    # must be reported as missing.
    merged = {name: w for name, w in base.items() if not adapter.saves_whole(name, prefix)}
    for name, weight in list(merged.items()):
        module = name.removesuffix(".weight")
        if weight.ndim == 2 and module not in factors and adapter.targets(module, prefix):
            if _IN_ENCODER.search(module):
                raise BerthError(
                    f"{ADAPTER} targets {module}, and the adapter has no tensors for it. "
                    "Check base_model_name_or_path, or save the adapter again."
                )
            del merged[name]  # The trained model may have had another head than the base.
    merged |= whole
    for module, (a, b, is_table) in factors.items():
        name, misfit = f"{module}.weight", _misfit(module, adapter)
        if a.ndim != 2 or b.shape[1:] != a.shape[:1]:
            raise misfit
        change = b @ a * np.float32(adapter.scale(module, prefix, rank=len(a)))
        change = change.T if is_table else change
        if name in merged and merged[name].shape == change.shape:
            merged[name] = merged[name] + change
        elif name in merged or _IN_ENCODER.search(module):
            raise misfit
        elif any(w.shape == change.shape for n, w in merged.items() if "embeddings." in n):
            raise tied(module)  # A decoder, which the base stores only as its embeddings.
        else:
            # A layer that the base lacks. A head that needs it is found missing. Otherwise this
            # is refused as any unread weight is, unless the task has no use for that layer.
            merged[f"{module}.adapter"] = np.ascontiguousarray(change)
    return merged


def tied(module: str) -> BerthError:
    return BerthError(f"the adapter changes {module}, which is tied to another weight. {MERGE}")


def _sort(own: Tensors) -> tuple[dict[str, tuple[Floats, Floats, bool]], Tensors]:
    """Splits the adapter's tensors into LoRA factors and full weights.

    Each module has its two factors, and whether it is an embedding table.
    """
    factors, whole = {}, dict(own)
    for match in filter(None, map(_FACTOR_A.fullmatch, own)):
        if (second := f"{match[1]}.lora_{match[2].replace('A', 'B')}") in own:
            factors[match[1]] = whole.pop(match[0]), whole.pop(second), match[2] == "embedding_A"
    for name in list(whole):
        if (original := _SPARE_COPY.sub("", name)) != name and original in own:
            del whole[name]
        elif original != name or "lora_" in name:
            raise BerthError(
                f"the adapter has a tensor that Berth cannot place: {name}. "
                f"Save it again with peft's save_pretrained. Or: {MERGE}"
            )
    return factors, whole


def _misfit(module: str, adapter: Adapter) -> BerthError:
    return BerthError(
        f"the adapter's {module} does not fit its base, {adapter.base_model_name_or_path}. "
        f"Check that this is the right base. If it is: {MERGE}"
    )
