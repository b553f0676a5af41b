"""One file for each family: from a checkpoint's config and weights to an `Encoder`."""

from berth.model.families.base import Family
from berth.model.families.bert import Bert, DistilBert, Electra, Ernie, Roberta
from berth.model.families.deberta import DebertaV2
from berth.model.families.modernbert import ModernBert
from berth.model.families.mpnet import MpNet

FAMILIES: dict[str, type[Family]] = {
    "bert": Bert,
    "camembert": Roberta,
    "deberta-v2": DebertaV2,
    "distilbert": DistilBert,
    "electra": Electra,
    "ernie": Ernie,
    "modernbert": ModernBert,
    "mpnet": MpNet,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
"""By the config's `model_type`."""
