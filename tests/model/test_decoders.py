"""The options of the decoder families, against transformers and sentence-transformers."""

import json

import peft
import pytest
import torch
import transformers

from berth.engine.model import load_tensorizer
from berth.errors import BerthError
from berth.repository.manifest import read_manifest
from tests.support.checkpoints import edit_json, make_checkpoint
from tests.support.oracle import Oracle
from tests.support.parity import TEXTS, assert_matches_transformers
from tests.support.serving import export_to, open_engine, predictor
from tests.support.transformers4 import save_and_read

BACKENDS = ("auto", "onnxruntime", "torch")
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3}}
WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("family", "task", "config"),
    [
        ("llama", "regression", {"attention_bias": True, "mlp_bias": True, "head_dim": 6}),
        ("llama", "regression", {"rope_parameters": LLAMA3, "num_key_value_heads": 4}),
        ("llama", "regression", {"pad_token_id": 2}),  # The token that ends each row.
        ("llama", "regression", {"pad_token_id": None}),
        ("llama", "embedding", {"is_causal": False}),
        ("mistral", "embedding", {"sliding_window": None}),
        ("mistral", "embedding", {"is_causal": False}),
        ("qwen2", "embedding", WINDOWED),
        ("qwen3", "classification", {"attention_bias": True, **WINDOWED}),
        ("gemma3_text", "embedding", {"use_bidirectional_attention": True}),
        ("gemma3_text", "regression", {"rope_parameters": LINEAR, "attention_bias": True}),
    ],
    ids=str,
)
def test_config_values(tmp_path, repo, family, task, config):
    folder = make_checkpoint(tmp_path / "model", family, task, **config)
    export_to(repo, folder)
    assert (repo / "model/1/encoder.json").exists()
    oracle = Oracle(folder, task)
    for backend in BACKENDS:
        with open_engine(repo, backend=backend, device="cpu") as engine:
            limit = engine.catalog.find("model").manifest.limits.max_length
            assert_matches_transformers(predictor(engine, "model"), oracle, task, limit)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.03), ("int8", 0.05)]
)
def test_a_bf16_checkpoint_pooled_by_its_last_token(tmp_path, repo, family, precision, tolerance):
    def to_bf16(model):
        model.to(torch.bfloat16)

    folder = make_checkpoint(tmp_path / "model", family, "embedding", edit=to_bf16)
    edit_json(folder / "1_Pooling/config.json", pooling_mode="lasttoken")
    export_to(repo, folder, precision=precision, **{"min_agreement": 0} if tolerance > 1e-4 else {})
    edit_json(folder / "config.json", dtype="float32")
    texts = [text for text, _ in TEXTS[:4]]
    expected = Oracle(folder, "embedding").embeddings(texts)
    for backend in ("auto", "onnxruntime", "openvino", *["torch"] * (precision != "int8")):
        with open_engine(repo, backend=backend, device="cpu") as engine:
            for result, vector in zip(predictor(engine, "model")(texts), expected, strict=True):
                assert result["embedding"] == pytest.approx(vector.tolist(), abs=tolerance)


def test_with_no_special_tokens_an_empty_text_is_one_pad_token(tmp_path, repo):
    folder = make_checkpoint(tmp_path / "model", "llama", "regression")
    edit_json(folder / "tokenizer.json", post_processor=None)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    export_to(repo, folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    pad_id = read_manifest(repo / "model/1").special_tokens.pad_id
    expected = model(torch.tensor([[pad_id]])).logits.item()
    with open_engine(repo) as engine:
        for options in ({}, {"return_windows": True}):
            _, empty = predictor(engine, "model")(["The key.", ""], **options)
            assert empty["score"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (None, "--task embedding, or for a yes/no reranker"),
        ("fill_mask", "is a decoder"),
        ("regression", "no trained head"),
    ],
)
def test_a_bare_language_model_is_told_what_it_can_be(tmp_path, repo, task, cause):
    with pytest.raises(BerthError, match=cause):
        export_to(repo, make_checkpoint(tmp_path / "model", "llama", "language_model"), task=task)


@pytest.mark.parametrize(("bos", "eos"), [(True, True), (False, False)])
def test_llamas_tokenizer_adds_what_its_settings_say_as_in_transformers_4(tmp_path, repo, bos, eos):
    """e5-mistral's tokenizer.json adds no end token, and its settings do."""
    folder = make_checkpoint(tmp_path / "model", "mistral", "embedding")
    edit_json(folder / "config.json", transformers_version="4.34.0")
    (folder / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')
    edits = {"add_bos_token": bos, "add_eos_token": eos, "add_prefix_space": "absent"}
    job = {
        "folder": folder,
        "kind": "LlamaTokenizerFast",
        "given": {},
        "removed": [],
        "edits": edits,
    }
    texts = [("the key", None), ("the key", "the mat")]
    [expected] = save_and_read([job], texts, 64)
    export_to(repo, folder)
    tensorizer = load_tensorizer(repo / "model/1", read_manifest(repo / "model/1"))
    assert [tensorizer.encode(*own).ids.tolist() for own in texts] == [
        each["input_ids"] for each in expected
    ]


def test_a_special_token_past_the_table_is_plain_text(tmp_path, repo):
    """As EmbeddingGemma's token for images is."""
    folder = make_checkpoint(tmp_path / "model", "gemma3_text", "embedding")
    oracle, texts = Oracle(folder, "embedding"), ["The key.", "a <image_soft_token>"]
    expected = oracle.embeddings(texts)
    oracle.tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    oracle.tokenizer.save_pretrained(folder)
    export_to(repo, folder)
    with open_engine(repo) as engine:
        for result, vector in zip(predictor(engine, "model")(texts), expected, strict=True):
            assert result["embedding"] == pytest.approx(vector.tolist(), abs=1e-4)


def test_an_adapter_on_a_language_model_pools_its_last_token(tmp_path, repo):
    base = make_checkpoint(tmp_path / "base", "qwen3", "language_model")
    settings = peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModel.from_pretrained(base), settings).eval()
    model.save_pretrained(tmp_path / "model")
    export_to(repo, tmp_path / "model", task="embedding")
    inputs = transformers.AutoTokenizer.from_pretrained(base)("The key.", return_tensors="pt")
    expected = model(**inputs).last_hidden_state[0, -1].tolist()
    with open_engine(repo) as engine:
        [result] = predictor(engine, "model")("The key.")
    assert result["embedding"] == pytest.approx(expected, abs=1e-4)


def test_rows_are_shorter_by_default_than_the_checkpoint_allows(tmp_path, repo):
    folder = make_checkpoint(
        tmp_path / "model", "qwen3", "regression", max_position_embeddings=40960
    )
    export_to(repo, folder)
    assert json.loads((repo / "model/1/manifest.json").read_text())["limits"]["max_length"] == 8192


@pytest.mark.hub
def test_a_hubs_language_model_with_no_task_is_refused_before_its_weights(repo, monkeypatch):
    monkeypatch.setattr("berth.exporter.sources.locating._fetch_weights", pytest.fail)
    with pytest.raises(BerthError, match="does not say what its task is"):
        export_to(repo, "HuggingFaceTB/SmolLM2-135M-Instruct")
