"""nomic-bert and GTE as their publishers saved them: other keys, other names, and an `auto_map`.

Each is a copy of a checkpoint that transformers saved, and must give that one's answers.
"""

import json
import shutil
import sys

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file

from berth.errors import BerthError
from berth.exporter.sources.checkpoint import open_checkpoint
from berth.exporter.sources.torch_models import load_model
from berth.repository.manifest import read_manifest
from tests.support.checkpoints import TOKENIZER_OF, edit_json, make_checkpoint
from tests.support.oracle import Oracle
from tests.support.parity import assert_matches_transformers, numbers_in, sample_inputs
from tests.support.serving import export_to, open_engine, predictor, run_berth

TASKS = ["classification", "regression", "token_classification", "fill_mask", "embedding"]
FAMILIES = ["nomic_bert", "gte"]
ALIBABA, NOMIC = "Alibaba-NLP/new-impl--", "nomic-ai/nomic-bert-2048--"
# A base of 50 and a factor of 16, over heads of 8 channels.
NTK = {"type": "ntk", "factor": 16.0}
NTK_AS_LINEAR = {"rope_type": "linear", "rope_theta": 800.0, "factor": 2.0}
PLAIN = {"rope_type": "default", "rope_theta": 50.0}
# None is transformers' default, so that a key which is not carried over shows.
STANDARD = {
    "nomic_bert": {"rope_parameters": PLAIN, "layer_norm_eps": 0.01},
    "gte": {"rope_parameters": NTK_AS_LINEAR, "layer_norm_eps": 0.01},
}
SHARED_KEYS = ("architectures", "vocab_size", "type_vocab_size", "id2label", "label2id")


def nomic_code(place=""):
    return {
        "AutoConfig": f"{place}configuration_hf_nomic_bert.NomicBertConfig",
        "AutoModel": f"{place}modeling_hf_nomic_bert.NomicBertModel",
        "AutoModelForMaskedLM": f"{place}modeling_hf_nomic_bert.NomicBertForPreTraining",
    }


def gte_code(place="", module="", name="New"):
    return {
        "AutoConfig": f"{place}configuration{module}.{name}Config",
        "AutoModel": f"{place}modeling{module}.{name}Model",
        "AutoModelForQuestionAnswering": f"{place}modeling{module}.{name}ForQuestionAnswering",
    }


def as_nomic(config, weights):
    config = {key: config[key] for key in SHARED_KEYS if key in config} | {
        "architectures": [config["architectures"][0].replace("MaskedLM", "PreTraining")],
        "auto_map": nomic_code(NOMIC),
        "model_type": "nomic_bert",
        "activation_function": "swiglu",
        "n_embd": 32,
        "n_head": 4,
        "n_inner": 48,
        "n_layer": 2,
        "n_positions": 128,
        "layer_norm_epsilon": 0.01,
        "pad_token_id": None,
        "prenorm": False,
        "qkv_proj_bias": False,
        "mlp_fc1_bias": False,
        "mlp_fc2_bias": False,
        "rotary_emb_base": 50,
        "rotary_emb_fraction": 1.0,
        "rotary_emb_interleaved": False,
        "rotary_emb_scale_base": None,
        "rotary_scaling_factor": None,
        "use_flash_attn": True,
    }
    return config, {
        name.replace("nomic_bert.", "bert."): weight
        for name, weight in weights.items()
        if not is_nomic_head_bias(name)
    }


def is_nomic_head_bias(name):
    """The original masked LM head has none."""
    return name in ("cls.predictions.bias", "cls.predictions.transform.dense.bias")


def zero_nomic_head_biases(model):
    for name, parameter in model.named_parameters():
        if is_nomic_head_bias(name):
            parameter.zero_()


def as_gte(config, weights):
    config = {key: value for key, value in config.items() if key != "rope_parameters"} | {
        "architectures": [config["architectures"][0].replace("Gte", "New")],
        "auto_map": gte_code(ALIBABA),
        "model_type": "new",
        "layer_norm_type": "layer_norm",
        "logn_attention_scale": False,
        "pack_qkv": True,
        "position_embedding_type": "rope",
        "rope_scaling": NTK,
        "rope_theta": 50,
        "unpad_inputs": False,
    }
    return config, {name.replace("gte.", "new."): weight for name, weight in weights.items()}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def original(tmp_path, folder):
    """Writes the original into `folder`, and gives the folder of transformers' own."""

    def write(family, task="embedding", *, standard=None, without=(), **changes):
        values = STANDARD[family] | (standard or {})
        own = make_checkpoint(tmp_path / "own", family, task, edit=zero_nomic_head_biases, **values)
        shutil.copytree(own, folder)
        config, weights = {"nomic_bert": as_nomic, "gte": as_gte}[family](
            json.loads((own / "config.json").read_text()), load_file(own / "model.safetensors")
        )
        config = {key: value for key, value in config.items() if key not in without} | changes
        (folder / "config.json").write_text(json.dumps(config))
        save_file(weights, folder / "model.safetensors")
        return own

    return write


def assert_same(repo, own, task):
    with open_engine(repo) as engine:
        manifest = engine.catalog.find("model").manifest
        assert manifest.task == task
        predict, length = predictor(engine, "model"), manifest.limits.max_length
        assert_matches_transformers(predict, Oracle(own, task), task, length)
    return manifest


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_head(original, repo, folder, caplog, family, task):
    own = original(family, task)
    export_to(repo, folder)
    assert assert_same(repo, own, task).checks[-1].name == "transformers"
    assert "rebuild" not in caplog.text


def test_an_original_that_transformers_has_saved_again(original, repo, folder, tmp_path):
    own, again = original("gte", "classification"), tmp_path / "again/model"
    load_model(
        folder, open_checkpoint(folder).config, "classification", strict=True
    ).save_pretrained(again)
    export_to(repo, again, tokenizer=str(folder))
    assert_same(repo, own, "classification")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("nomic_bert", {"auto_map": nomic_code("Snowflake/snowflake-arctic-embed-m-long--")}),
        ("nomic_bert", {"hidden_size": 32, "hidden_act": "silu", "rope_parameters": PLAIN}),
        ("gte", {"standard": {"type_vocab_size": 0}}),
        ("gte", {"standard": {"rope_parameters": PLAIN}, "rope_scaling": None}),
        (
            "gte",
            {
                "without": ["rope_scaling", "rope_theta"],
                "rope_parameters": NTK | {"rope_type": "ntk", "rope_theta": 50},
            },
        ),
        (
            "gte",
            {
                "model_type": "gte",
                "architectures": ["GteModel"],
                "auto_map": gte_code("", "_hf_alibaba_nlp_gte", "Gte"),
                "use_memory_efficient_attention": "true",
            },
        ),
    ],
    ids=["arctic-long", "both-keys", "no-segments", "unscaled", "saved-again", "arctic-v2"],
)
def test_other_configs(original, repo, folder, family, changes):
    own = original(family, **changes)
    export_to(repo, folder)
    assert_same(repo, own, "embedding")


def test_english_gte_has_wordpiece_and_segments(original, repo, folder, monkeypatch, caplog):
    monkeypatch.setitem(TOKENIZER_OF, "gte", "bert")
    own = original("gte", "regression", standard={"type_vocab_size": 2})
    export_to(repo, folder)
    assert "token_type_ids" in [spec.name for spec in assert_same(repo, own, "regression").inputs]
    assert "rebuild" not in caplog.text


def test_an_embedding_beside_a_head_for_sparse_weights(original, repo, folder):
    own = original("gte", architectures=["NewModel", "NewForTokenClassification"], num_labels=1)
    path = folder / "model.safetensors"
    head = {"classifier.weight": torch.ones(1, 32), "classifier.bias": torch.ones(1)}
    save_file({f"new.{name}": weight for name, weight in load_file(path).items()} | head, path)
    export_to(repo, folder)
    assert_same(repo, own, "embedding")


@pytest.mark.parametrize(("base", "factor"), [(20000, 8.0), (500000, 2.0), (160000, 1)])
def test_ntk_frequencies(original, folder, base, factor):
    scaling = {"type": "ntk", "factor": factor}
    standard = {"hidden_size": 128, "num_attention_heads": 2}
    original("gte", standard=standard, rope_theta=base, rope_scaling=scaling)
    expected = [(base * factor) ** (-c / 64) / factor ** (2 / 64) for c in range(0, 64, 2)]
    position = open_checkpoint(folder).family.layer(1).attention.position
    assert position.frequencies.tolist() == approx(expected, rel=3e-7, abs=0)


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({"rotary_scaling_factor": 2, "max_trained_positions": 64}, 64),
        ({"without": ["rotary_scaling_factor"], "max_trained_positions": 64}, 64),
        ({"rotary_scaling_factor": 2, "n_positions": 8192}, 2048),
        ({"rope_parameters": PLAIN | {"rope_type": "dynamic"}, "max_trained_positions": 64}, 64),
    ],
    ids=str,
)
def test_nomic_rows_end_before_dynamic_scaling_starts(original, repo, folder, changes, limit):
    original("nomic_bert", **changes)
    with pytest.raises(BerthError, match=f"limit of {limit} tokens"):
        export_to(repo, folder, max_length=limit + 1)


@pytest.mark.parametrize("saved", [None, 200])
def test_nomic_without_scaling_reads_past_its_trained_positions(original, repo, folder, saved):
    """As in nomic-embed-text-v1.5, where these are 8,192 and 2,048."""
    own = original(
        "nomic_bert", n_positions=160, max_position_embeddings=64, max_trained_positions=64
    )
    edit_json(folder / "sentence_bert_config.json", max_seq_length=saved)
    edit_json(own / "sentence_bert_config.json", max_seq_length=saved or 160)
    export_to(repo, folder)
    assert assert_same(repo, own, "embedding").limits.max_length == (saved or 160)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("nomic_bert", "moe_every_n_layers", 2),
        ("nomic_bert", "activation_function", "geglu"),
        ("nomic_bert", "prenorm", True),
        ("nomic_bert", "parallel_block", True),
        ("nomic_bert", "causal", True),
        ("nomic_bert", "use_rms_norm", True),
        ("nomic_bert", "norm_mlp", True),
        ("nomic_bert", "qkv_proj_bias", True),
        ("nomic_bert", "mlp_fc1_bias", True),
        ("nomic_bert", "mlp_fc2_bias", True),
        ("nomic_bert", "rotary_emb_fraction", 0.5),
        ("nomic_bert", "rotary_emb_fraction", 0),
        ("nomic_bert", "rotary_emb_interleaved", True),
        ("nomic_bert", "rotary_emb_scale_base", 512),
        ("nomic_bert", "rotary_head_dim", True),
        ("nomic_bert", "rotary_emb_base", "50"),
        ("nomic_bert", "type_vocab_size", 0),
        ("nomic_bert", "n_inner", None),
        # transformers' keys, where they disagree with the original's.
        ("nomic_bert", "hidden_act", "gelu"),
        ("nomic_bert", "num_attention_heads", 2),
        ("nomic_bert", "rope_parameters", PLAIN | {"rope_theta": 1000}),
        ("nomic_bert", "rope_scaling", PLAIN | {"rope_type": "linear", "factor": 2}),
        ("gte", "position_embedding_type", "absolute"),
        ("gte", "layer_norm_type", "rms_norm"),
        ("gte", "logn_attention_scale", True),
        ("gte", "pack_qkv", False),
        ("gte", "hidden_act", "silu"),
        ("gte", "rope_theta", None),
        ("gte", "rope_scaling", NTK | {"mixed_b": 0.625}),
        ("gte", "rope_scaling", NTK | {"type": "yarn"}),
        ("gte", "rope_scaling", NTK | {"factor": 0.5}),
        ("gte", "rope_scaling", "ntk"),
    ],
    ids=str,
)
def test_another_network_is_refused_by_its_key(original, repo, folder, family, key, value):
    original(family, **{key: value})
    with pytest.raises(BerthError, match=f"sets {key} to .*code of its own"):
        export_to(repo, folder)


@pytest.mark.parametrize("key", ["qkv_proj_bias", "rotary_emb_fraction", "rotary_emb_base"])
def test_an_absent_key_is_not_guessed(original, repo, folder, key):
    original("nomic_bert", without=[key])
    with pytest.raises(BerthError, match=key):
        export_to(repo, folder)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("nomic_bert", {"auto_map": nomic_code("someone/nomic-bert-2048--")}),
        ("nomic_bert", {"auto_map": {"AutoModel": "modeling_hf_nomic_bert.NomicVisionModel"}}),
        ("nomic_bert", {"model_type": "bert"}),
        ("gte", {"auto_map": gte_code("someone/new-impl--")}),
        ("gte", {"auto_map": gte_code(ALIBABA) | {"AutoModel": "modeling.NewerModel"}}),
        ("gte", {"auto_map": gte_code(ALIBABA) | {"AutoTokenizer": [None, "tokens.Tokenizer"]}}),
        ("gte", {"auto_map": "modeling.NewModel"}),
        ("gte", {"model_type": "nomic_bert"}),
    ],
    ids=lambda value: str(value)[-50:],
)
def test_unknown_code_is_refused(original, repo, folder, family, changes):
    original(family, **changes)
    with pytest.raises(BerthError, match=r"^the checkpoint needs code of its own"):
        export_to(repo, folder)


@pytest.mark.parametrize(
    ("family", "code"),
    [
        ("bert", "jinaai/jina-bert-implementation--modeling_bert.JinaBertModel"),
        ("xlm-roberta", "jinaai/xlm-roberta-flash-implementation--modeling_lora.XLMRobertaLoRA"),
    ],
)
def test_code_that_borrows_a_model_type_is_refused(repo, folder, family, code):
    make_checkpoint(folder, family, "embedding")
    edit_json(folder / "config.json", auto_map={"AutoModel": code})
    with pytest.raises(BerthError, match="code of its own"):
        export_to(repo, folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_that_an_edited_copy_added_are_refused(original, repo, folder, family):
    original(family)
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"projection.weight": torch.ones(8, 32)}, path)
    with pytest.raises(BerthError, match=r"would ignore: projection\.weight"):
        export_to(repo, folder)


@pytest.mark.parametrize("task", ["question_answering", "classification", "fill_mask"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_head_is_refused(original, repo, folder, family, task):
    original(family)
    with pytest.raises(BerthError, match=f"no trained {task} head"):
        export_to(repo, folder, task=task)


@pytest.mark.parametrize(("family", "code"), [("nomic_bert", nomic_code()), ("gte", gte_code())])
def test_the_checkpoints_code_never_runs(original, repo, folder, tmp_path, family, code):
    own, mark = original(family, auto_map=code), tmp_path / "mark"
    for module in {"__init__", *(name.partition(".")[0] for name in code.values())}:
        (folder / f"{module}.py").write_text(f"open({str(mark)!r}, 'w').close()\n")
    export_to(repo, folder)
    assert not mark.exists()
    assert_same(repo, own, "embedding")


@pytest.mark.parametrize(("family", "task"), [("nomic_bert", "fill_mask"), ("gte", "regression")])
def test_export_needs_no_torch(original, repo, folder, family, task):
    own = original(family, task)
    program = """
import runpy, sys
sys.modules["torch"] = None
runpy.run_module("berth", run_name="__main__")
"""
    outcome = run_berth("-c", program, "export", folder, "--repo", repo, command=[sys.executable])
    assert outcome.returncode == 0, outcome.stderr
    assert "transformers" not in [check.name for check in assert_same(repo, own, task).checks]


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_is_behind_the_gate(original, repo, folder, tmp_path, family):
    original(family)
    with pytest.raises(BerthError, match="--min-agreement"):
        export_to(repo, folder, precision="int8", min_agreement=1.0)
    export_to(repo, folder, precision="int8", min_agreement=0.9)
    export_to(repo, folder, name="exact")
    manifest = read_manifest(repo / "model/1")
    gate = manifest.checks[-1].measured
    assert (manifest.precision, gate["bytes"] < gate["fp32_bytes"]) == ("int8", True)
    with open_engine(repo) as engine:
        reduced, exact = (
            numbers_in(predictor(engine, name)(sample_inputs("embedding")))
            for name in ("model", "exact")
        )
    assert reduced != exact
    assert reduced == approx(exact, abs=0.05)
