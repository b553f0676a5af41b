"""Embeddings against sentence-transformers, on folders that it saved itself."""

import json
import shutil

import numpy as np
import pytest
import torch
from pytest import approx
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from berth.errors import BerthError, InvalidRequestError
from tests.support.checkpoints import edit_json, make_checkpoint
from tests.support.oracle import Oracle
from tests.support.serving import export_to, open_engine, predictor

TEXTS = ["The Ferry left at dawn.", "", " The key ", "rain " * 400]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("base"), "roberta", None)


def vectors(predict, **options):
    return np.array(
        [result["embedding"] for result in predict(TEXTS, **options, overflow="truncate")]
    )


def assert_same_vectors(repo, folder, **export_options):
    export_to(repo, folder, name="model", **export_options)
    with open_engine(repo) as engine:
        actual = vectors(predictor(engine, "model"))
    assert actual == approx(Oracle(folder, "embedding").embeddings(TEXTS), abs=1e-4)


@pytest.mark.parametrize(
    ("modes", "steps"),
    [
        ("cls", lambda: [modules.Dense(32, 8), modules.Normalize()]),
        (modules.Pooling.POOLING_MODES[::-1], list),
        ("max", lambda: [modules.Normalize(), modules.Dense(32, 8, False, torch.nn.Identity())]),
    ],
    ids=["cls", "all", "max"],
)
def test_pooling_and_later_modules(repo, tmp_path, base, modes, steps):
    stack = [
        modules.Transformer(str(base), max_seq_length=20),
        modules.Pooling(32, modes),
        *steps(),
    ]
    prompts = {"prompts": {"passage": "the sky: "}, "default_prompt_name": "passage"}
    SentenceTransformer(modules=stack, device="cpu", **prompts).save(
        str(tmp_path / "saved"), create_model_card=False
    )
    assert_same_vectors(repo, tmp_path / "saved")


def test_lowercasing_from_a_config_with_an_early_name(repo, tmp_path):
    folder = make_checkpoint(tmp_path / "model", "roberta", "embedding")
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    (folder / "sentence_bert_config.json").rename(folder / "sentence_roberta_config.json")
    assert_same_vectors(repo, folder)


def test_a_plain_checkpoint_is_pooled_by_its_mean(repo, checkpoints):
    assert_same_vectors(repo, checkpoints["topics"], task="embedding")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"prompt": "the cat "}, {"prompt": "the cat "}),
        ({"dimensions": 5}, {"truncate_dim": 5, "normalize_embeddings": True}),
    ],
    ids=str,
)
def test_options(engine, checkpoints, ours, theirs):
    expected = Oracle(checkpoints["vectors"], "embedding").embeddings(TEXTS, **theirs)
    assert vectors(predictor(engine, "vectors"), **ours) == approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt_name": "other"}, "no prompt 'other'. Prompts: query."),
        ({"prompt_name": "query", "prompt": ""}, "not both"),
        ({"normalize": False}, "always normalizes"),
        ({"dimensions": 33}, "over the model's 32"),
        ({"overflow": "error"}, r"inputs\[3\]: longer than the model's limit of 126"),
    ],
    ids=str,
)
def test_options_that_cannot_be_honoured(engine, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        predictor(engine, "vectors")(TEXTS, **options)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("modules.json", {"type": "sentence_transformers.models.LSTM"}, "Pooling, LSTM"),
        ("modules.json", {"type": "theirs.Normalize"}, "theirs.Normalize"),
        ("modules.json", {"path": "../elsewhere"}, "unusual folder"),
        ("modules.json", {"path": ".."}, "unusual folder"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused(repo, tmp_path, checkpoints, file, changes, cause):
    folder = shutil.copytree(checkpoints["vectors"], tmp_path / "model")
    content = json.loads((folder / file).read_text())
    (content[-1] if isinstance(content, list) else content).update(changes)
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(BerthError, match=cause):
        export_to(repo, folder)
