"""LoRA adapters, against peft's own unmerged model."""

import dataclasses
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

import berth
from berth.errors import BerthError
from berth.repository.manifest import read_manifest
from tests.support.checkpoints import MODEL_CLASSES, edit_json, make_checkpoint
from tests.support.oracle import Oracle
from tests.support.parity import assert_matches_transformers
from tests.support.serving import export_to, open_engine, predictor

TASK_TYPES = {
    "classification": "SEQ_CLS",
    "regression": "SEQ_CLS",
    "token_classification": "TOKEN_CLS",
    "question_answering": "QUESTION_ANS",
}
HONOURED = {
    "lora_alpha": 3,
    "use_rslora": True,
    "r": 4,
    "rank_pattern": {"value": 2},
    "alpha_pattern": {"layer.1.attention.self.query": 9},
    "bias": "all",
    "target_modules": ["query", "value", "word_embeddings"],
    "exclude_modules": ["layer.0.attention.self.value"],
    "modules_to_save": ["pooler"],
    "lora_dropout": 0.1,
    "init_lora_weights": "gaussian",
}
REFUSED = {
    "use_dora": True,
    "init_lora_weights": "pissa",
    "fan_in_fan_out": True,
    "lora_bias": True,
    "layer_replication": [[0, 1]],
    "trainable_token_indices": [5],
    "peft_type": "IA3",
    "task_type": "CAUSAL_LM",
    "from_a_later_peft": True,
}


@pytest.fixture
def train(tmp_path):
    def train(family="bert", task="classification", base_task=None, labels=3, *, tokens=(), **lora):
        """The adapter's folder, and the model that it came from."""
        base = make_checkpoint(tmp_path / "base", family, base_task)
        (base / "modules.json").unlink(missing_ok=True)
        oracle = Oracle(base, base_task)
        model = MODEL_CLASSES[task].from_pretrained(base, num_labels=labels)
        if tokens:
            oracle.tokenizer.add_tokens(list(tokens))
            oracle.tokenizer.save_pretrained(tmp_path / "model")
            model.resize_token_embeddings(len(oracle.tokenizer))
        targets = None if family == "deberta-v2" else "all-linear"
        lora = {"task_type": TASK_TYPES.get(task), "target_modules": targets} | lora
        oracle.model = peft.get_peft_model(model, peft.LoraConfig(**lora)).eval()
        with torch.no_grad():
            for parameter in filter(lambda p: p.requires_grad, oracle.model.parameters()):
                parameter += 0.1 * torch.randn_like(parameter)
        oracle.model.save_pretrained(tmp_path / "model")
        return tmp_path / "model", oracle

    return train


@pytest.fixture
def assert_right(repo):
    def check(folder, oracle, task="classification"):
        export_to(repo, folder, max_length=100)
        with open_engine(repo) as engine:
            assert_matches_transformers(predictor(engine, "model"), oracle, task, 100)

    return check


@pytest.mark.parametrize(
    ("family", "task", "base_task", "labels"),
    [
        ("bert", "classification", None, 5),
        ("bert", "classification", "classification", 3),
        ("distilbert", "regression", "fill_mask", 1),
        ("roberta", "classification", "fill_mask", 2),
        ("modernbert", "classification", "fill_mask", 4),
        ("deberta-v2", "question_answering", None, 2),
        ("electra", "fill_mask", "fill_mask", 2),
    ],
)
def test_answers_are_pefts(train, assert_right, family, task, base_task, labels):
    assert_right(*train(family, task, base_task, labels), task)


def test_every_honoured_setting(train, assert_right):
    assert_right(*train(**HONOURED))


def test_added_tokens(train, assert_right):
    assert_right(*train(tokens=["<e1>", "the key"]))


def test_a_base_whose_pickled_tensors_are_transposed_views(train, assert_right, tmp_path):
    folder, oracle = train()
    stored = tmp_path / "base/model.safetensors"
    views = {name: w.t().contiguous().t() for name, w in load_file(stored).items()}
    torch.save(views, stored.with_name("pytorch_model.bin"))
    stored.unlink()
    assert_right(folder, oracle)


@pytest.mark.parametrize("key", ["modules_to_save", "target_modules"])
def test_a_changed_table_that_is_tied_is_refused(train, repo, key):
    lora = {"target_modules": ["query"], key: ["word_embeddings"]}
    with pytest.raises(BerthError, match=r"word_embeddings.*is tied"):
        export_to(repo, train("bert", "fill_mask", "fill_mask", **lora)[0])


def test_an_adapter_for_embeddings_does_not_take_its_bases_head(train, repo):
    folder, oracle = train("bert", None, "fill_mask", task_type="FEATURE_EXTRACTION")
    with pytest.raises(BerthError, match="does not say what its task is"):
        export_to(repo, folder)
    export_to(repo, folder, task="embedding")
    with open_engine(repo) as engine:
        [result] = predictor(engine, "model")("the key")
    expected = oracle.run("the key")[1].last_hidden_state[0].mean(0)
    assert result["embedding"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("place", ["model", "base"])
def test_an_adapter_hides_no_other_head(train, repo, tmp_path, place):
    folder, _ = train("bert", None, None, task_type="FEATURE_EXTRACTION")
    (tmp_path / place / "config_setfit.json").write_text("{}")
    with pytest.raises(BerthError, match="SetFit"):
        export_to(repo, folder, task="embedding")


def test_an_adapter_beside_full_weights_goes_onto_them(train, assert_right, tmp_path, caplog):
    folder, oracle = train(base_task="classification")
    shutil.copytree(tmp_path / "base", folder, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "base")
    assert_right(folder, oracle)
    assert "goes onto the weights beside it" in caplog.text


def test_labels_stay_only_with_a_head_of_the_same_kind_and_size(train, repo, tmp_path):
    folder, _ = train(base_task="classification")
    edit_json(tmp_path / "base/config.json", id2label={0: "a", 1: "b", 2: "c"}, label2id=None)
    options = {"repo": repo, "if_changed": True}
    assert [berth.export(folder, **options) for _ in range(2)] == ["model@1"] * 2
    edit_json(tmp_path / "base/config.json", architectures=["BertForTokenClassification"])
    assert berth.export(folder, **options) == "model@2"
    labels = [read_manifest(repo / f"model/{version}").labels[0] for version in (1, 2)]
    assert labels == ["a", "LABEL_0"]


def test_what_is_not_understood_is_named(train, repo):
    folder, _ = train()
    path = folder / "adapter_config.json"
    saved = path.read_text()
    # Any other key of peft's is off by default, so that setting it is refused like these.
    for field in dataclasses.fields(peft.LoraConfig):
        if field.name.endswith("_config") and field.name not in ("eva_config", "runtime_config"):
            REFUSED.setdefault(field.name, {"on": True})
    for key, value in REFUSED.items():
        path.write_text(saved)
        edit_json(path, **{key: value})
        with pytest.raises(BerthError, match=f"{key}.*merge_and_unload"):
            export_to(repo, folder)


def test_a_head_that_was_not_saved_is_never_random(train, repo):
    folder, _ = train("deberta-v2")  # peft leaves out DeBERTa's pooler, which was random.
    with pytest.raises(BerthError, match=r"no trained classification head.*modules_to_save"):
        export_to(repo, folder)


def test_another_base_is_named(train, repo, tmp_path):
    folder, _ = train()
    make_checkpoint(tmp_path / "base", task=None, hidden_size=16)
    with pytest.raises(BerthError, match="does not fit its base"):
        export_to(repo, folder)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(BerthError, match="base_model_name_or_path: there is no folder"):
        export_to(repo, folder)


def test_an_adapter_in_a_subfolder_is_reported(train, repo, tmp_path, caplog):
    folder, _ = train(base_task="classification")
    folder.rename(tmp_path / "base/tickets")
    export_to(repo, tmp_path / "base")
    assert "tickets is left out" in caplog.text
