"""One file for each family: from a checkpoint's config and weights to an `Encoder`."""

from typing import Any

from berth.errors import BerthError
from berth.model.families.base import Family
from berth.model.families.bert import Bert, DistilBert, Electra, Ernie, Roberta
from berth.model.families.deberta import DebertaV2
from berth.model.families.gemma3 import Gemma3
from berth.model.families.gte import Gte
from berth.model.families.llama import Llama
from berth.model.families.mistral import Mistral
from berth.model.families.modernbert import ModernBert
from berth.model.families.mpnet import MpNet
from berth.model.families.nomic import NomicBert
from berth.model.families.qwen import Qwen2, Qwen3

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "camembert": Roberta,
    "deberta-v2": DebertaV2,
    "distilbert": DistilBert,
    "electra": Electra,
    "ernie": Ernie,
    "gemma3_text": Gemma3,
    "gte": Gte,
    "llama": Llama,
    "mistral": Mistral,
    "modernbert": ModernBert,
    "mpnet": MpNet,
    "nomic_bert": NomicBert,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
"""The family for each `model_type` in config.json."""


def without_own_code(config: dict[str, Any]) -> dict[str, Any]:
    """Converts a config.json with an `auto_map` to that of the same network in transformers."""
    for family in FAMILIES.values():
        if standard := family.standard_config(config):
            return standard
    raise BerthError("the checkpoint needs code of its own (auto_map), which Berth never runs.")
