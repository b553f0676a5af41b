"""`berth tei` reads a checkpoint by TEI's rules. The numbers are from transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from pytest import approx
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

from berth.errors import BerthError
from berth.exporter.tei.export import TeiExport, export_as_tei
from berth.exporter.tei.files import find_files
from berth.repository.layout import Repository
from berth.repository.manifest import read_manifest
from tests.support.checkpoints import edit_json, make_checkpoint, write_json_files
from tests.support.serving import open_engine, predictor

TEXT = "The key is under the mat."
USUAL = {
    "name": "model",
    "unpooled_name": "tokens",
    "pooling": None,
    "dense_path": None,
    "max_batch_tokens": 16384,
    "precision": "fp32",
    "may_use_fp32": False,
    "may_shorten": True,
}


def exported(folder, repo, **flags):
    wanted = TeiExport(**USUAL | flags)
    files = find_files(str(folder), None, wanted.dense_path, repo, repo)
    export_as_tei(Repository(repo), files, wanted)
    return read_manifest(repo / "model/1")


def answer(repo, **options):
    with open_engine(repo, poll_interval=0) as engine:
        return predictor(engine, "model")([TEXT], **options)[0]


def output(folder, text=TEXT, kind=AutoModel):
    given = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    with torch.inference_mode():
        return kind.from_pretrained(folder)(**given)[0][0].numpy()


@pytest.fixture
def embedder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints["vectors"], tmp_path / "embedder")


def test_the_pooling_flag_overrides_the_folder(embedder, repo):
    exported(embedder, repo, pooling="last-token")
    assert answer(repo, normalize=False)["embedding"] == approx(output(embedder)[-1], abs=1e-4)


def test_what_tei_skips_is_skipped(embedder, repo):
    edit_json(
        embedder / "1_Pooling/config.json", pooling_mode_max_tokens=True, include_prompt=False
    )
    edit_json(embedder / "config_sentence_transformers.json", truncate_dim=8)
    wanted = output(embedder, f"where is {TEXT}").mean(0)
    edit_json(embedder / "tokenizer_config.json", do_lower_case=False)
    exported(embedder, repo)
    got = answer(repo, normalize=False, prompt_name="query")
    assert got["embedding"] == approx(wanted, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_decoder_needs_no_tokenizer_settings(tmp_path, repo, family):
    folder = make_checkpoint(tmp_path / "decoder", family, task="embedding")
    tokenizer = folder / "tokenizer.json"
    wanted = output(folder)[-1]
    tokenizer.write_text(tokenizer.read_text().replace("<pad>", "<|p|>").replace("[PAD]", "<|p|>"))
    exported(folder, repo, pooling="last-token")
    assert answer(repo, normalize=False)["embedding"] == approx(wanted, abs=1e-4)
    assert (repo / "tokens/1").exists()


def test_dense_path_replaces_the_only_dense_module(embedder, repo):
    modules = json.loads((embedder / "modules.json").read_text())
    modules[2] |= {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    write_json_files(embedder, {"modules.json": modules})
    for path, size in (("2_Dense", 16), ("small", 4)):
        config = {"in_features": 32, "out_features": size, "bias": False}
        write_json_files(embedder, {f"{path}/config.json": config})
        weight = torch.randn(size, 32) / 8
        save_file({"linear.weight": weight}, embedder / path / "model.safetensors")
    with pytest.raises(BerthError, match="no Dense module in absent"):
        exported(embedder, repo, dense_path="absent")
    exported(embedder, repo, dense_path="small")
    wanted = np.tanh(weight.numpy() @ output(embedder).mean(0))
    assert answer(repo, normalize=False)["embedding"] == approx(wanted, abs=1e-4)


def test_splade_pooling_takes_a_masked_language_model(checkpoints, repo):
    exported(checkpoints["masks"], repo, pooling="splade")
    logits, got = output(checkpoints["masks"], kind=AutoModelForMaskedLM), answer(repo)
    dense = np.zeros(logits.shape[1])
    dense[got["indices"]] = got["values"]
    assert dense == approx(np.log1p(np.maximum(logits, 0)).max(0), abs=1e-4)


def test_a_classifier_reads_all_of_its_positions_and_flags_nothing(tmp_path, repo):
    labels = {0: "safe", 1: "injection"}
    folder = make_checkpoint(tmp_path / "guard", "roberta", id2label=labels, num_labels=2)
    edit_json(folder / "tokenizer_config.json", model_max_length=32)
    manifest = exported(folder, repo, pooling="mean")
    assert (manifest.task, manifest.limits.max_length) == ("classification", 126)
    assert manifest.defaults == {}


def test_max_batch_tokens_shortens_the_model_only_with_auto_truncate(checkpoints, repo):
    with pytest.raises(BerthError, match="128 tokens, which is over --max-batch-tokens 64"):
        exported(checkpoints["score"], repo, max_batch_tokens=64, may_shorten=False)
    assert exported(checkpoints["score"], repo, max_batch_tokens=64).limits.max_length == 64


def test_a_default_precision_that_fails_its_checks_gives_way_to_fp32(
    checkpoints, repo, monkeypatch
):
    def fail(_):
        raise BerthError("it overflows")

    monkeypatch.setattr("berth.exporter.build.Gate.fastest_to_pass", fail)
    with pytest.raises(BerthError, match="it overflows"):
        exported(checkpoints["vectors"], repo, precision="fp16")
    manifest = exported(checkpoints["vectors"], repo, precision="fp16", may_use_fp32=True)
    assert manifest.precision == "fp32"


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("entities", {}, "no route for a BertForTokenClassification"),
        ("terms", {}, "Give --pooling splade"),
        ("vectors", {"pooling": "splade"}, "needs a masked language model"),
        ("colbert", {}, "berth serve"),
    ],
)
def test_a_model_that_tei_would_misread_is_refused(checkpoints, repo, name, flags, message):
    with pytest.raises(BerthError, match=message):
        exported(checkpoints[name], repo, **flags)


def test_only_a_bert_has_a_default_pooling(tmp_path, repo):
    folder = make_checkpoint(tmp_path / "bare", "mpnet", task="fill_mask")
    with pytest.raises(BerthError, match="Give --pooling"):
        exported(folder, repo)
