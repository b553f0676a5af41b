"""Checkpoints whose weights are only in pytorch_model.bin."""

import json
import os

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file

from berth.errors import BerthError
from berth.exporter.sources.locating import locate
from berth.repository.manifest import read_manifest
from tests.support.checkpoints import make_checkpoint
from tests.support.oracle import Oracle
from tests.support.parity import assert_matches_transformers
from tests.support.serving import export_to, open_engine, predictor

BIN = "pytorch_model.bin"


def as_pickle(folder, weights=None, **options):
    safe = folder / "model.safetensors"
    torch.save(weights or load_file(safe), folder / BIN, **options)
    safe.unlink()
    return folder


@pytest.fixture
def folder(tmp_path):
    return make_checkpoint(tmp_path / "model")


@pytest.fixture
def assert_right(repo, tmp_path):
    def check(oracle, task):
        export_to(repo, tmp_path / "model")
        manifest = read_manifest(repo / "model/1")
        assert manifest.layout == "unpadded"
        with open_engine(repo) as engine:
            predict = predictor(engine, "model")
            assert_matches_transformers(predict, oracle, task, manifest.limits.max_length)

    return check


def test_a_known_family_gets_the_fast_graph_from_the_oldest_format(assert_right, tmp_path):
    folder = make_checkpoint(tmp_path / "model", task="fill_mask")
    oracle = Oracle(folder, "fill_mask")
    # As transformers used to save: tied weights under both names, and the buffers.
    weights = oracle.model.state_dict() | {"bert.embeddings.position_ids": torch.arange(128)[None]}
    as_pickle(folder, weights, _use_new_zipfile_serialization=False)
    assert_right(oracle, "fill_mask")


def test_transposed_views_are_stored_once(repo, folder):
    stored = load_file(folder / "model.safetensors")
    as_pickle(folder, {name: weight.t().contiguous().t() for name, weight in stored.items()})
    export_to(repo, folder)
    assert (repo / "model/1/encoder.json").stat().st_size < 50_000


def test_shards_in_bfloat16(assert_right, tmp_path):
    folder = make_checkpoint(tmp_path / "model", edit=lambda model: model.bfloat16())
    oracle = Oracle(folder, "classification")
    weights = load_file(folder / "model.safetensors")
    shards = {name: f"pytorch_model-0000{len(name) % 2 + 1}-of-00002.bin" for name in weights}
    for shard in set(shards.values()):
        torch.save(
            {name: weights[name] for name in weights if shards[name] == shard}, folder / shard
        )
    (folder / f"{BIN}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    (folder / "model.safetensors").unlink()
    assert_right(oracle, "classification")


def test_a_sentence_transformers_folder_with_a_dense_layer(assert_right, tmp_path):
    folder = make_checkpoint(tmp_path / "model", task="embedding")
    modules = json.loads((folder / "modules.json").read_text())
    modules[2] |= {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text(
        '{"in_features": 32, "out_features": 8, "bias": true,'
        ' "activation_function": "torch.nn.modules.activation.Tanh"}'
    )
    layer = torch.nn.ModuleDict({"linear": torch.nn.Linear(32, 8)})
    torch.save(layer.state_dict(), folder / "2_Dense" / BIN)
    assert_right(Oracle(as_pickle(folder), "embedding"), "embedding")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("family", ["bert", "albert"])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_run_code_is_refused(repo, tmp_path, family, zipped):
    folder = make_checkpoint(tmp_path / "model", family)
    weights = load_file(folder / "model.safetensors") | {"extra": MakesFolder(tmp_path / "ran")}
    as_pickle(folder, weights, _use_new_zipfile_serialization=zipped)
    with pytest.raises(BerthError, match="holds more than tensors"):
        export_to(repo, folder)
    assert not (tmp_path / "ran").exists()
    assert not repo.exists()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b"very much not a pickle"), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "cannot be read"),
        (lambda path: torch.save({"epoch": 3}, path), "not a model's weights"),
    ],
)
def test_damaged_files(repo, folder, write, message):
    write(as_pickle(folder) / BIN)
    with pytest.raises(BerthError, match=message):
        export_to(repo, folder)


def test_without_torch_the_message_says_what_to_install(repo, folder, monkeypatch):
    as_pickle(folder)
    monkeypatch.setattr("berth.extras.is_installed", lambda _: False)
    with pytest.raises(BerthError, match=rf"{BIN}.*pip install .*'torch>="):
        export_to(repo, folder)


def test_a_pickle_counts_only_where_there_are_no_safetensors(repo, folder):
    def revision(content):
        (folder / BIN).write_bytes(content)
        return locate(str(folder))[1].revision

    before = locate(str(folder))[1].revision
    assert revision(b"never opened") == before
    export_to(repo, folder)
    (folder / "model.safetensors").unlink()
    assert revision(b"one") == revision(b"one") != revision(b"two")


@pytest.mark.parametrize(
    ("offered", "fetched"),
    [
        (["model.safetensors", BIN], ["model.safetensors"]),
        ([BIN, "training_args.bin", "modeling.py", f"old/{BIN}"], [BIN]),
        (
            ["model.safetensors", BIN, "modules.json", "2_Dense/config.json", f"2_Dense/{BIN}"],
            ["model.safetensors", "modules.json", "2_Dense/config.json", f"2_Dense/{BIN}"],
        ),
    ],
)
def test_the_hub_is_asked_for_a_pickle_only_where_it_has_no_safetensors(
    tmp_path, monkeypatch, offered, fetched
):
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in steps.items()
    ]

    (tmp_path / "1_Pooling").mkdir()
    (pooling := tmp_path / "1_Pooling/config.json").write_text("{}")

    def download(hub_id, revision, **patterns):
        for name in filter_repo_objects(["config.json", "vocab.txt", *offered], **patterns):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            dense = {"in_features": 1, "out_features": 1}
            own = {"modules.json": modules, "2_Dense/config.json": dense}
            content = own.get(name, {"model_type": "bert"})
            (tmp_path / name).write_text(json.dumps(content))
        return tmp_path

    monkeypatch.setattr("berth.exporter.sources.locating.snapshot_download", download)
    locate("owner/name")
    pooling.unlink()
    found = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert found == {"config.json", "vocab.txt", *fetched}
