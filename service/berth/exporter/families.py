"""How the BERT families differ, as data. A new family is one entry in `FAMILIES`."""

from dataclasses import dataclass, replace

CONFIGURED = "configured"
"""In place of an activation's name: the one that the config gives the encoder."""


@dataclass(frozen=True)
class LayerNames:
    prefix: str
    query: str
    key: str
    value: str
    attention_output: str
    attention_norm: str
    expand: str
    contract: str
    output_norm: str


@dataclass(frozen=True)
class SequenceHead:
    """output(activation(dense(first token)))"""

    dense: str
    activation: str
    output: str


@dataclass(frozen=True)
class MaskHead:
    """decoder(norm(activation(dense(token))))"""

    dense: str
    activation: str
    norm: str
    decoder: str
    shared_bias: str
    """Where the decoder's bias is kept, if the decoder has none of its own."""


@dataclass(frozen=True)
class Family:
    prefix: str
    layer: LayerNames
    sequence_head: SequenceHead
    mask_head: MaskHead
    pretraining_heads: tuple[str, ...] = ()
    positions_follow_padding: bool = False
    """Whether positions count from the pad id plus one, as in RoBERTa."""
    has_segments: bool = True
    has_task_types: bool = False
    projects_embeddings: bool = False
    """Whether embeddings may have a size of their own, as in ELECTRA."""
    fixed_epsilon: float | None = None
    """For a family whose LayerNorm ignores the config."""
    config_activation: str = "hidden_act"
    config_intermediate_size: str = "intermediate_size"


ANSWER_HEAD = "qa_outputs"
TOKEN_HEAD = "classifier"

_BERT = Family(
    prefix="bert",
    layer=LayerNames(
        prefix="encoder.layer",
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        attention_output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        expand="intermediate.dense",
        contract="output.dense",
        output_norm="output.LayerNorm",
    ),
    sequence_head=SequenceHead("pooler.dense", "tanh", "classifier"),
    mask_head=MaskHead(
        dense="cls.predictions.transform.dense",
        activation=CONFIGURED,
        norm="cls.predictions.transform.LayerNorm",
        decoder="cls.predictions.decoder",
        shared_bias="cls.predictions.bias",
    ),
    pretraining_heads=("pooler.dense", "cls.predictions", "cls.seq_relationship"),
)

_DISTILBERT = Family(
    prefix="distilbert",
    layer=LayerNames(
        prefix="transformer.layer",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        expand="ffn.lin1",
        contract="ffn.lin2",
        output_norm="output_layer_norm",
    ),
    sequence_head=SequenceHead("pre_classifier", "relu", "classifier"),
    mask_head=MaskHead(
        "vocab_transform", CONFIGURED, "vocab_layer_norm", "vocab_projector", "vocab_projector.bias"
    ),
    pretraining_heads=("vocab_transform", "vocab_layer_norm", "vocab_projector"),
    has_segments=False,
    fixed_epsilon=1e-12,
    config_activation="activation",
    config_intermediate_size="hidden_dim",
)

_ROBERTA = replace(
    _BERT,
    prefix="roberta",
    sequence_head=SequenceHead("classifier.dense", "tanh", "classifier.out_proj"),
    mask_head=MaskHead(
        "lm_head.dense", "gelu", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias"
    ),
    pretraining_heads=("pooler.dense", "lm_head"),
    positions_follow_padding=True,
)

_ELECTRA = replace(
    _BERT,
    prefix="electra",
    sequence_head=SequenceHead("classifier.dense", "gelu", "classifier.out_proj"),
    mask_head=MaskHead(
        dense="generator_predictions.dense",
        activation="gelu",
        norm="generator_predictions.LayerNorm",
        decoder="generator_lm_head",
        shared_bias="generator_lm_head.bias",
    ),
    pretraining_heads=("discriminator_predictions", "generator_predictions", "generator_lm_head"),
    projects_embeddings=True,
)

FAMILIES = {
    "bert": _BERT,
    "camembert": _ROBERTA,
    "distilbert": _DISTILBERT,
    "electra": _ELECTRA,
    "ernie": replace(_BERT, prefix="ernie", has_task_types=True),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
