"""GTE v1.5, multilingual GTE and Arctic Embed M v2: GeGLU, and static NTK scaling."""

import re
from typing import Any, ClassVar

from berth.model.families.base import split
from berth.model.families.rotary_bert import (
    RotaryBert,
    another_network,
    check_same,
    names_only,
    positive,
)
from berth.model.spec import Head, Layer

_HEADS = (
    "Model",
    "ForMaskedLM",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForMultipleChoice",
    "ForQuestionAnswering",
)
# By model_type: Alibaba's code, and Snowflake's renamed copy of it.
_CODE = {
    "new": (
        ["configuration.NewConfig", *(f"modeling.New{head}" for head in _HEADS)],
        ["Alibaba-NLP/new-impl"],
    ),
    "gte": (
        [
            "configuration_hf_alibaba_nlp_gte.GteConfig",
            *(f"modeling_hf_alibaba_nlp_gte.Gte{head}" for head in _HEADS),
        ],
        ["Snowflake/snowflake-arctic-embed-m-v2.0"],
    ),
}
# The defaults of the publisher's code. With these values, it matches transformers' network.
_USUAL = {
    "position_embedding_type": "rope",
    "layer_norm_type": "layer_norm",
    "logn_attention_scale": False,
    "pack_qkv": True,
    "hidden_act": "gelu",  # The original's masked LM head follows it, and transformers' does not.
}
_DEFAULTS = {"vocab_size": 30528, "max_position_embeddings": 2048, "rope_theta": 10000.0}
_REPLACED = ("auto_map", "rope_theta", "rope_scaling")


class Gte(RotaryBert):
    prefix = r"new\.gte|gte|new"  # transformers saves a loaded original with both.
    decoder_name = "lm_head.decoder"
    idle_weights = ("pooler.dense", "lm_head")
    has_biases = True
    renamed_in_memory: ClassVar = {
        "encoder.layer.": ("layers.",),
        ".attention.qkv_proj.": (".self_attn.q_proj.", ".self_attn.k_proj.", ".self_attn.v_proj."),
        ".attention.o_proj.": (".self_attn.o_proj.",),
        ".up_gate_proj.": (".up_proj.", ".gate_proj."),
        ".attn_ln.": (".post_attention_layernorm.",),
        ".mlp_ln.": (".post_mlp_layernorm.",),
        "lm_head.norm.": ("lm_head.layer_norm.",),
    }

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any] | None:
        code = _CODE.get(str(config["model_type"]))
        if not (code and names_only(config["auto_map"], *code)):
            return None
        given = _USUAL | _DEFAULTS | config
        check_same(given, _USUAL)
        classes = [re.sub("^New", "Gte", str(name)) for name in config.get("architectures") or ()]
        own = {"model_type": "gte", "architectures": classes, "rope_parameters": _rope(given)}
        return {key: value for key, value in given.items() if key not in _REPLACED} | own

    def original_layer(self, index: int) -> Layer:
        at, inner = f"encoder.layer.{index}.", self.config.intermediate_size
        fused = self.linear(f"{at}attention.qkv_proj", 3 * self.hidden)
        query, key, value = split(fused, "query", "key", "value")
        output = self.linear(f"{at}attention.o_proj")
        up, gate = split(self.linear(f"{at}mlp.up_gate_proj", 2 * inner, bias=False), "up", "gate")
        return Layer(
            self.attention(query, key, value, output, self.position),
            self.norm(f"{at}attn_ln"),
            self.feed_forward(up, self.linear(f"{at}mlp.down_proj", inputs=inner), gate),
            self.norm(f"{at}mlp_ln"),
        )

    def mask_head(self) -> Head:
        norm = "lm_head.layer_norm" if self.is_renamed else "lm_head.norm"
        return self.language_model("lm_head.dense", "gelu", norm, "lm_head.decoder.bias")


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """Converts the original RoPE settings to transformers' `rope_parameters`.

    At every length, "ntk" equals linear scaling by `factor ** (2 / head size)` with a larger base.
    """
    # transformers 5 saves rope_scaling as rope_parameters, with the base inside.
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(stated := config.get(key) or {"type": "default"}, dict):
        raise another_network(config, key)
    kind = stated.get("type", stated.get("rope_type"))
    theta = positive(config | stated, "rope_theta")
    if kind == "default":
        return {"rope_type": "default", "rope_theta": theta}
    is_fixed = kind == "ntk" and stated.get("mixed_b") is None
    if not (is_fixed and isinstance(factor := stated.get("factor"), int | float) and factor >= 1):
        raise another_network(config, key)
    size = positive(config, "hidden_size") / positive(config, "num_attention_heads")
    return {"rope_type": "linear", "rope_theta": theta * factor, "factor": factor ** (2 / size)}
