"""A published description is the whole model: another runtime can answer from it alone."""

import json

import numpy as np
import pytest

from berth.errors import BerthError
from berth.repository.contents import read_verified
from berth.repository.description import read_description
from berth.repository.manifest import read_manifest
from tests.support.checkpoints import SENTENCES, make_checkpoint
from tests.support.numpy_runtime import run_row
from tests.support.oracle import Oracle
from tests.support.serving import export_to


def contents_of(folder):
    manifest = read_manifest(folder)
    return read_verified(folder, manifest, manifest.checksums)


@pytest.mark.parametrize(
    ("family", "task", "config", "precision"),
    [
        ("bert", "classification", {}, "fp32"),
        ("roberta", "fill_mask", {}, "fp32"),
        ("mpnet", "token_classification", {}, "fp32"),
        ("deberta-v2", "classification", {"conv_kernel_size": 3}, "fp32"),
        ("modernbert", "classification", {"classifier_pooling": "mean"}, "fp32"),
        ("bert", "fill_mask", {}, "fp16"),
        ("modernbert", "fill_mask", {}, "int8"),
        ("distilbert", "classification", {}, "int8"),
    ],
    ids=str,
)
def test_numpy_gives_transformers_logits(tmp_path, repo, family, task, config, precision):
    folder = make_checkpoint(tmp_path / "model", family, task, **config)
    export_to(
        repo,
        folder,
        **{} if precision == "fp32" else {"precision": precision, "min_agreement": 0.0},
    )
    encoder = read_description(contents_of(repo / "model/1"))
    encoded, output = Oracle(folder, task).run(*SENTENCES[:2])
    ids = encoded.input_ids[0].numpy()
    actual = run_row(encoder, ids, encoded.get("token_type_ids", [0 * ids])[0], masks=[2, 9])
    expected = output.logits[0, [2, 9]] if task == "fill_mask" else output.logits[0]
    tolerance = {"fp32": 1e-4, "fp16": 1e-2, "int8": 0.15}[precision]
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=tolerance)
    assert encoder.layers[0].feed_forward.up.weight.dtype == precision.replace("fp", "float")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_no_matrix_is_stored_twice(tmp_path, repo, precision):
    folder = make_checkpoint(tmp_path / "model", "deberta-v2", "fill_mask")
    export_to(
        repo,
        folder,
        **{} if precision == "fp32" else {"precision": precision, "min_agreement": 0.0},
    )
    written_out = []

    def note(entry):
        written_out.append(np.size(entry.get("values", ())))

    json.loads((repo / "model/1/encoder.json").read_text(), object_hook=note)
    assert max(written_out) <= 64


def test_what_layers_share_is_one_object(tmp_path, repo):
    export_to(repo, make_checkpoint(tmp_path / "model", "mpnet"))
    first, second = read_description(contents_of(repo / "model/1")).layers
    assert first.attention.position is second.attention.position


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"{", b""),
        (b"{", b"[" * 2000),
        (b'"offset":', b'"offset":9999999'),
        (b'"offset":', b'"offset":' + b"9" * 19),
        (b'"offset":', b'"offset":-9999999'),
        (b'"offset":', b'"strides":[0,0],"offset":'),
        (b'"offset":', b'"dtype":"object","shape":[2],"offset":'),
    ],
    ids=range(7),
)
def test_a_damaged_description_is_an_error(tiny_repo, old, new):
    contents = dict(contents_of(tiny_repo / "topics/1"))
    damaged = contents["encoder.json"].tobytes().replace(old, new)
    with pytest.raises(BerthError, match=r"encoder\.json is damaged"):
        read_description(contents | {"encoder.json": np.frombuffer(damaged, np.uint8)})
