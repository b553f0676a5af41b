"""The options of the families whose attention knows position, against transformers."""

import numpy as np
import pytest
import torch
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

from berth.errors import BerthError
from berth.exporter.sources.checkpoint import open_checkpoint
from berth.model.families import deberta, mpnet
from tests.support.checkpoints import edit_json, make_checkpoint
from tests.support.oracle import Oracle
from tests.support.parity import assert_matches_transformers
from tests.support.serving import export_to, open_engine, predictor

DISTANCES = np.arange(-8191, 8192)
BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)


@pytest.mark.parametrize(("count", "farthest"), [(256, 512), (16, 128), (32, 64), (256, 8192)])
def test_debertas_buckets(count, farthest):
    expected = make_log_bucket_position(torch.tensor(DISTANCES), count, farthest).long()
    np.testing.assert_array_equal(deberta.log_buckets(DISTANCES, count, farthest), expected)


def test_mpnets_buckets():
    expected = MPNetEncoder.relative_position_bucket(-torch.tensor(DISTANCES))
    np.testing.assert_array_equal(mpnet.buckets(DISTANCES), expected)


@pytest.mark.parametrize(
    ("family", "task", "config"),
    [
        ("deberta-v2", "token_classification", {"conv_kernel_size": 3, "conv_act": "gelu"}),
        (
            "deberta-v2",
            "regression",
            {"conv_kernel_size": 5, "conv_groups": 4, "num_hidden_layers": 1},
        ),
        (
            "deberta-v2",
            "fill_mask",
            {"legacy": False, "share_att_key": False, "norm_rel_ebd": "none"},
        ),
        ("deberta-v2", "fill_mask", {"embedding_size": 16, "position_biased_input": True}),
        ("deberta-v2", "regression", {"pos_att_type": "c2p", "type_vocab_size": 2}),
        ("deberta-v2", "regression", {"pos_att_type": ["p2c"], "pooler_hidden_act": "tanh"}),
        ("deberta-v2", "regression", {"position_buckets": -1, "max_relative_positions": 10}),
        ("deberta-v2", "regression", {"relative_attention": False}),
        ("deberta-v2", "regression", {"pos_att_type": None}),
        ("deberta-v2", "fill_mask", {"legacy": False, "tie_word_embeddings": False}),
        ("modernbert", "regression", {"classifier_pooling": "mean", **BIASES}),
        ("modernbert", "fill_mask", {"decoder_bias": False, "tie_word_embeddings": False}),
        (
            "modernbert",
            "regression",
            {"hidden_activation": "silu", "classifier_activation": "relu"},
        ),
        # As in mmBERT.
        (
            "modernbert",
            "fill_mask",
            {"local_rope_theta": 160000, "position_embedding_type": "sans_pos"},
        ),
    ],
    ids=str,
)
def test_config_values(tmp_path, repo, family, task, config):
    folder = make_checkpoint(tmp_path / "model", family, task, **config)
    export_to(repo, folder)
    oracle = Oracle(folder, task)
    for backend in ("auto", "onnxruntime"):
        with open_engine(repo, backend=backend) as engine:
            assert_matches_transformers(predictor(engine, "model"), oracle, task, 128)


def test_what_a_family_cannot_describe_is_traced(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 2.0}
    checkpoint = open_checkpoint(make_checkpoint(tmp_path, "modernbert", rope_scaling=scaling))
    assert (checkpoint.family, checkpoint.why_traced) == (
        None,
        "config.json sets rope_type to 'yarn'",
    )


def test_modernberts_heads_share_names_but_are_not_taken_for_each_other(tmp_path, repo):
    folder = make_checkpoint(tmp_path / "model", "modernbert", num_labels=2)
    with pytest.raises(BerthError, match="no trained question_answering head"):
        export_to(repo, folder, task="question_answering")


def test_a_null_rope_theta_is_named(tmp_path, repo):
    folder = make_checkpoint(tmp_path / "model", "modernbert")
    edit_json(folder / "config.json", rope_parameters=None, local_rope_theta=None)
    with pytest.raises(BerthError, match="local_rope_theta meant global_rope_theta"):
        export_to(repo, folder)
