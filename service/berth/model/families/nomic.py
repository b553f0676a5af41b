"""nomic-bert, as in nomic-embed-text: SwiGLU and no biases. Its own config has GPT-2's keys."""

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

_REPOSITORIES = ("nomic-ai/nomic-bert-2048", "Snowflake/snowflake-arctic-embed-m-long")
_CLASSES = (
    "configuration_hf_nomic_bert.NomicBertConfig",
    "modeling_hf_nomic_bert.NomicBertModel",
    "modeling_hf_nomic_bert.NomicBertForPreTraining",
    "modeling_hf_nomic_bert.NomicBertForSequenceClassification",
    "modeling_hf_nomic_bert.NomicBertForTokenClassification",
    "modeling_hf_nomic_bert.NomicBertForMultipleChoice",
    "modeling_hf_nomic_bert.NomicBertForQuestionAnswering",
)
# With these values the original code is transformers' network.
_USUAL = {
    "moe_every_n_layers": 0,
    "activation_function": "swiglu",
    "prenorm": False,
    "parallel_block": False,
    "causal": False,
    "use_rms_norm": False,
    "norm_mlp": False,
    "qkv_proj_bias": False,
    "mlp_fc1_bias": False,
    "mlp_fc2_bias": False,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "rotary_head_dim": False,
}
# The defaults of the publisher's code, for the settings that are not off by default.
_DEFAULTS = {
    "qkv_proj_bias": True,
    "mlp_fc1_bias": True,
    "mlp_fc2_bias": True,
    "type_vocab_size": 2,
    "rotary_scaling_factor": 1,
    "max_trained_positions": 2048,
}
_ORIGINAL_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "type_vocab_size": "type_vocab_size",
}


class NomicBert(RotaryBert):
    prefix = "nomic_bert|bert"
    decoder_name = "cls.predictions.decoder"
    idle_weights = ("pooler.dense", "cls.predictions")
    embedding_norm_name = "emb_ln"
    has_biases = False
    renamed_in_memory: ClassVar = {
        "emb_ln.": ("embeddings.LayerNorm.",),
        "encoder.layers.": ("layers.",),
        ".attn.Wqkv.": (".self_attn.q_proj.", ".self_attn.k_proj.", ".self_attn.v_proj."),
        ".attn.out_proj.": (".self_attn.o_proj.",),
        ".fc11.": (".up_proj.",),
        ".fc12.": (".gate_proj.",),
        ".fc2.": (".down_proj.",),
        ".norm1.": (".post_attention_layernorm.",),
        ".norm2.": (".post_mlp_layernorm.",),
    }

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any] | None:
        is_known = names_only(config["auto_map"], _CLASSES, _REPOSITORIES)
        if not (is_known and config["model_type"] == "nomic_bert"):
            return None
        given = _DEFAULTS | config
        check_same(given, _USUAL)
        own: dict[str, Any] = {key: positive(given, old) for key, old in _ORIGINAL_KEYS.items()}
        own["hidden_act"] = "silu"
        # Newer checkpoints have transformers' keys too. Either set may have trained the weights.
        check_same(own | given, own)
        own |= _positions(given)
        own["pad_token_id"] = config.get("pad_token_id") or 0  # transformers refuses null.
        own["architectures"] = [
            str(name).replace("ForPreTraining", "ForMaskedLM")
            for name in config.get("architectures") or ()
        ]
        return {key: value for key, value in config.items() if key != "auto_map"} | own

    def original_layer(self, index: int) -> Layer:
        at, inner = f"encoder.layers.{index}.", self.config.intermediate_size
        fused = self.linear(f"{at}attn.Wqkv", 3 * self.hidden, bias=False)
        query, key, value = split(fused, "query", "key", "value")
        output = self.linear(f"{at}attn.out_proj", bias=False)
        up, gate = (self.linear(f"{at}mlp.{name}", inner, bias=False) for name in ("fc11", "fc12"))
        down = self.linear(f"{at}mlp.fc2", inputs=inner, bias=False)
        return Layer(
            self.attention(query, key, value, output, self.position),
            self.norm(f"{at}norm1"),
            self.feed_forward(up, down, gate),
            self.norm(f"{at}norm2"),
        )

    def mask_head(self) -> Head:
        at = "cls.predictions"
        # The original head has biases only if the feed-forward has. transformers' always has.
        bias = f"{at}.bias" in self.weights or getattr(self.config, "mlp_fc1_bias", True)
        dense = self.linear(f"{at}.transform.dense", activation=self.activation, bias=bias)
        decoder = self.decoder(f"{at}.bias" if bias else None)
        return Head((dense, self.norm(f"{at}.transform.layer_norm"), decoder), "masks")


def _positions(config: dict[str, Any]) -> dict[str, Any]:
    """`rope_parameters` and `max_position_embeddings`, as transformers reads them."""
    rope = {"rope_type": "default", "rope_theta": positive(config, "rotary_emb_base")}
    is_dynamic = bool(config["rotary_scaling_factor"])
    for key in ("rope_parameters", "rope_scaling"):
        stated = config.get(key) or rope
        if not (
            isinstance(stated, dict)
            and stated.get("rope_type") in ("default", "dynamic")
            and stated.get("rope_theta") == rope["rope_theta"]
        ):
            raise another_network(config, key)
        is_dynamic |= stated["rope_type"] == "dynamic"
    trained = positive(config, "max_trained_positions")
    keys = filter(config.get, ("n_positions", "max_position_embeddings"))
    length = max((positive(config, key) for key in keys), default=trained)
    if is_dynamic:
        # Past the trained length, the batch's longest row would set the frequencies. Rows end
        # there, so the factor has no effect.
        rope |= {"rope_type": "dynamic", "factor": 1.0}
        length = min(length, trained)
    return {"rope_parameters": rope, "max_position_embeddings": length}
