"""A model reads the ids that it was trained on, which here are those of the real transformers 4."""

import json
import logging
import shutil
from dataclasses import dataclass, field

import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import snapshot_download
from pytest import approx
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers

import berth
from berth.errors import BerthError
from berth.exporter.sources.checkpoint import open_checkpoint
from berth.exporter.sources.tokenizer.given import open_tokenizer
from berth.repository.manifest import read_manifest
from berth.tokenization import tensorizer
from tests.support import transformers4
from tests.support.checkpoints import SENTENCES, edit_json, make_checkpoint, write_vocabulary
from tests.support.oracle import Oracle
from tests.support.parity import assert_matches_transformers, assert_same_zero_shot
from tests.support.serving import export_to, open_engine, predictor

LENGTH = 48
WORDS = "bert.embeddings.word_embeddings.weight"
LONG = " ".join(f"{number} tide" for number in range(3000))
TEXTS = [
    *((text, None) for text in SENTENCES),
    ("The KEY [SEP] is </s> under the [MASK] <mask> Ferryboat", None),
    ("Where is the key?", "The key is under the mat."),
    (LONG, None),
    ("Where is the key?", LONG),
    (LONG[:300], LONG[:200]),
]
BERT_NAMES = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
BERT_NAMES |= {"bos_token": "[CLS]", "eos_token": "[SEP]"}


@dataclass
class Case:
    family: str
    kind: str
    given: dict = field(default_factory=dict)
    edits: dict = field(default_factory=dict)
    removed: tuple = ()
    vocabulary_of: str = ""
    warning: str = ""


ANEW, OVERRIDDEN = "Berth uses tokenizer.json", "Berth uses those settings"
CASES = {
    "bert": Case("bert", "BertTokenizerFast"),
    "roberta": Case("roberta", "RobertaTokenizerFast"),
    "wordpiece-roberta": Case(
        "roberta", "RobertaTokenizerFast", BERT_NAMES, vocabulary_of="bert", warning=ANEW
    ),
    "wordpiece-xlm-roberta": Case(
        "xlm-roberta", "XLMRobertaTokenizerFast", BERT_NAMES, vocabulary_of="bert", warning=ANEW
    ),
    "stale-prefix-space": Case(
        "xlm-roberta", "XLMRobertaTokenizerFast", {"add_prefix_space": False}, warning=ANEW
    ),
    "stale-prefix-space-no-file": Case(
        "xlm-roberta",
        "XLMRobertaTokenizerFast",
        {"add_prefix_space": False},
        removed=("tokenizer.json",),
    ),
    "bare-roberta": Case(
        "roberta",
        "RobertaTokenizer",
        edits={"added_tokens_decoder": "absent", "mask_token": "absent"},
        removed=("tokenizer.json", "special_tokens_map.json"),
        warning="like transformers 4",
    ),
    "bare-deberta": Case(
        "roberta",
        "DebertaTokenizer",
        removed=("tokenizer.json",),
        warning="like transformers 4",
    ),
    "generic": Case("bert", "PreTrainedTokenizerFast", warning="Berth gives them"),
    "generic-no-segments": Case(
        "bert", "PreTrainedTokenizerFast", {"model_input_names": ["input_ids", "attention_mask"]}
    ),
    "distilbert-class": Case("bert", "DistilBertTokenizerFast"),
    "albert": Case(
        "albert", "AlbertTokenizerFast", BERT_NAMES, vocabulary_of="bert", warning="gives them"
    ),
    "cased": Case("bert", "BertTokenizerFast", edits={"do_lower_case": False}, warning=OVERRIDDEN),
    "uncased-by-default": Case(
        "bert",
        "BertTokenizerFast",
        {"do_lower_case": False},
        {"do_lower_case": "absent"},
        warning=OVERRIDDEN,
    ),
    "accents": Case(
        "bert", "BertTokenizerFast", edits={"strip_accents": False}, warning=OVERRIDDEN
    ),
    "chinese": Case(
        "bert", "BertTokenizerFast", edits={"tokenize_chinese_chars": False}, warning=OVERRIDDEN
    ),
    "generic-keeps-its-casing": Case(
        "distilbert", "PreTrainedTokenizerFast", edits={"do_lower_case": False}
    ),
    "prefix-space": Case(
        "roberta", "RobertaTokenizerFast", edits={"add_prefix_space": True}, warning=OVERRIDDEN
    ),
    "generic-prefix-space": Case(
        "roberta", "PreTrainedTokenizerFast", edits={"add_prefix_space": True}, warning=OVERRIDDEN
    ),
    "left": Case("bert", "BertTokenizerFast", {"truncation_side": "left"}),
    "split": Case("bert", "BertTokenizerFast", {"split_special_tokens": True}),
    "split-bpe": Case("roberta", "RobertaTokenizerFast", {"split_special_tokens": True}),
    "added": Case(
        "bert",
        "BertTokenizerFast",
        edits={"added_tokens_decoder": "absent", "additional_special_tokens": ["Ferryboat"]},
    ),
    "python-only-settings": Case(
        "bert", "BertTokenizerFast", edits={"do_basic_tokenize": False, "never_split": ["KEY"]}
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each case's folder, and the inputs that transformers 4 makes of `TEXTS` with it."""
    root, jobs = tmp_path_factory.mktemp("saved"), []
    for name, case in CASES.items():
        folder = make_checkpoint(root / name, case.family, "regression", vocab_size=600)
        if case.vocabulary_of:
            for path in [*folder.glob("[vm][oe]*.[tj]*"), *folder.glob("*.model")]:
                path.unlink()
            lender = make_checkpoint(root / f"{name}-lender", case.vocabulary_of)
            shutil.copy(lender / "tokenizer.json", folder)
        # Only what transformers 4 writes is to stay.
        kept = {"pad_token": "<pad>" if "roberta" in case.family else "[PAD]"}
        (folder / "tokenizer_config.json").write_text(json.dumps(kept))
        edit_json(folder / "config.json", transformers_version=transformers4.VERSION)
        job = {key: getattr(case, key) for key in ("kind", "given", "edits", "removed")}
        jobs.append({"folder": folder, **job})
    read = transformers4.save_and_read(jobs, TEXTS, LENGTH)
    return {name: (root / name, inputs) for name, inputs in zip(CASES, read, strict=True)}


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING, "berth")
    return lambda: [message for message in caplog.messages if "single letters" not in message]


def scores_of(folder, inputs):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    names = ("input_ids", "token_type_ids")
    with torch.no_grad():
        rows = ({n: torch.tensor([row[n]]) for n in names if n in row} for row in inputs)
        return [model(**row).logits.item() for row in rows]


def served_scores(repo, name):
    with open_engine(repo) as engine:
        inputs = [{"text": a, "text_pair": b} for a, b in TEXTS]
        results = predictor(engine, name)(inputs, overflow="truncate")
    return [result["score"] for result in results]


@pytest.mark.parametrize("name", [name for name in CASES if name != "albert"])
def test_scores_are_those_of_transformers_4(saved, repo, warnings, name):
    folder, inputs = saved[name]
    export_to(repo, folder, max_length=LENGTH)
    assert served_scores(repo, name) == approx(scores_of(folder, inputs), abs=1e-4)
    expected = CASES[name].warning
    assert any(expected in message for message in warnings()) if expected else not warnings()


def test_pieces_that_transformers_5_joins_otherwise_are_refused(tmp_path, repo):
    folder = make_checkpoint(tmp_path, "xlm-roberta", vocabulary_only=True, vocab_size=600)
    edit_json(folder / "config.json", transformers_version="4.30.0.dev0-custom")
    open_checkpoint(folder)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES * 5),
        model_prefix=str(folder / "sentencepiece.bpe"),
        model_type="bpe",
        vocab_size=200,
        minloglevel=2,
    )
    with pytest.raises(BerthError, match="differently from SentencePiece"):
        export_to(repo, folder)


def test_an_onnx_files_tokenizer_follows_the_release_beside_it(saved):
    folder, inputs = saved["generic-prefix-space"]
    assert open_tokenizer(folder, None).reference(SENTENCES[0]).input_ids == inputs[0]["input_ids"]


def test_albert_keeps_its_segments(saved):
    folder, inputs = saved["albert"]
    checkpoint = open_checkpoint(folder)
    assert "token_type_ids" in inputs[0]
    assert checkpoint.takes_token_types("regression")
    assert not checkpoint.takes_token_types("embedding")  # One text is all in segment 0.


def test_a_prefix_space_leaves_offsets_right(saved):
    folder, inputs = saved["prefix-space"]
    tokenizer = open_checkpoint(folder).tokenizer.for_task("token_classification")
    offsets = tokenizer.encode(SENTENCES[0]).offsets
    assert list(map(list, offsets)) == inputs[0]["offset_mapping"]


def test_a_model_that_transformers_5_saved_gets_no_segments(saved, tmp_path, repo, warnings):
    folder = shutil.copytree(saved["generic"][0], tmp_path / "model")
    edit_json(folder / "config.json", transformers_version="5.2.0")
    export_to(repo, folder)
    assert "list token_type_ids under model_input_names" in warnings()[0]
    with open_engine(repo) as engine:
        oracle = Oracle(folder, "regression")
        assert_matches_transformers(predictor(engine, "model"), oracle, "regression", 128)


@pytest.mark.parametrize("release", ["4.47.1", "5.2.0"])
def test_other_releases_left_a_generic_tokenizers_prefix_space_alone(tmp_path, release):
    folder = make_checkpoint(tmp_path, "roberta", transformers_version=release)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    edit_json(folder / "config.json", transformers_version=release)
    ours = open_checkpoint(folder).tokenizer.for_task("classification")
    assert ours.encode("key").ids == tokenizer.encode("key").ids


@pytest.mark.parametrize("name", ["wordpiece-roberta", "generic", "cased", "left", "split"])
def test_training_saves_the_tokenizer_that_it_used(saved, tmp_path, repo, name):
    source, inputs = saved[name]
    rows = [{"text": text, "text_pair": "key", "label": n} for n, text in enumerate(SENTENCES)]
    out, options = tmp_path / "out", {"task": "regression", "max_length": LENGTH, "epochs": 1}
    berth.train(source, rows[1:], held_out=rows[:1], output=out, name="out", repo=repo, **options)
    assert served_scores(repo, "out") == approx(scores_of(out, inputs), abs=1e-4)
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    for texts, expected in zip(TEXTS, inputs, strict=True):
        actual = theirs(*texts, truncation=True, max_length=LENGTH)
        assert dict(actual) == {key: expected[key] for key in expected if key != "offset_mapping"}


def test_left_truncation_holds_for_zero_shot_and_rerank(tmp_path, repo, checkpoints):
    for name in ("nli", "score"):
        folder = shutil.copytree(checkpoints[name], tmp_path / name)
        edit_json(folder / "tokenizer_config.json", truncation_side="left", model_max_length=128)
        export_to(repo, folder)
    nli, score = Oracle(tmp_path / "nli", "classification"), Oracle(folder, "regression")
    nli.model.config.label2id = {name: n for n, name in nli.model.config.id2label.items()}
    with open_engine(repo) as engine:
        assert_same_zero_shot(predictor(engine, "nli"), nli)
        [labelled] = predictor(engine, "nli")(LONG, labels=["key", "rain"], overflow="truncate")
        [ranked] = predictor(engine, "score")(LONG, query="key", overflow="truncate")
    expected = nli.pipeline("zero-shot-classification")(LONG, ["key", "rain"])
    assert labelled["confidence"] == approx(expected["scores"][0], abs=1e-5)
    assert ranked["score"] == approx(score.logits("key", LONG, 128).sigmoid().item(), abs=1e-5)


def test_a_direction_in_tokenizer_json_is_the_truncation_side(tmp_path, repo, checkpoints):
    folder = shutil.copytree(checkpoints["topics"], tmp_path / "model")
    truncation = {"direction": "Left", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    export_to(repo, folder)
    expected = Oracle(folder, "classification").logits(LONG, None, 128).softmax(-1).max().item()
    with open_engine(repo) as engine:
        [result] = predictor(engine, "model")(LONG, overflow="truncate")
    assert result["confidence"] == approx(expected, abs=1e-5)
    assert read_manifest(repo / "model/1").tokenizing.truncation_side == "left"


def test_a_typed_mask_stays_a_mask_where_special_tokens_are_split(tmp_path, repo, checkpoints):
    folder = shutil.copytree(checkpoints["masks"], tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", split_special_tokens=True)
    export_to(repo, folder)
    with open_engine(repo) as engine:
        oracle = Oracle(checkpoints["masks"], "fill_mask")
        assert_matches_transformers(predictor(engine, "model"), oracle, "fill_mask", 128)
        assert len(engine.catalog.find("model").tensorizer.tokenize("[SEP]")) > 1


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("share_room", lambda first, second, room: (room // 2, room - room // 2)),
        ("Tensorizer.cut", lambda self, tokens, length: tokens[-length:]),
    ],
)
def test_rows_that_differ_from_transformers_fail_a_check(
    repo, checkpoints, monkeypatch, name, fault
):
    monkeypatch.setattr(f"{tensorizer.__name__}.{name}", fault)
    with pytest.raises(BerthError, match=r"tokenizer check failed.*input_ids differ"):
        export_to(repo, checkpoints["topics"])


@pytest.mark.parametrize(
    ("words", "warns"),
    [
        (SENTENCES[0].lower().replace(",", "").split(), False),
        ([*"abcdefghijklmnopqrstuvwxyz", *(f"##{c}" for c in "abcdefghijklmnopqrstuvwxyz")], True),
        (SENTENCES[0].upper().split(), True),
        ([*"今天下大雨我在家中看小山上的花"], False),
        (["сегодня", "мы", "были", "дома", "потому", "что", "весь", "день"], False),
        (["СЕГОДНЯ", "МЫ", "БЫЛИ", "ДОМА"], True),
    ],
    ids=["English", "letters", "wrong case", "Chinese", "Russian", "Russian in the wrong case"],
)
def test_a_tokenizer_that_cannot_read_its_own_script_must_be_the_models_own(
    tmp_path, repo, checkpoints, caplog, words, warns
):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(words)]
    folder = shutil.copytree(checkpoints["topics"], tmp_path / "topics")
    (path := tmp_path / "vocab.txt").write_text("\n".join(tokens))
    edit_json(folder / "config.json", vocab_size=len(tokens))
    weights = load_file(folder / "model.safetensors")
    weights[WORDS] = weights[WORDS][: len(tokens)]
    save_file(weights, folder / "model.safetensors")
    if warns:
        with pytest.raises(BerthError, match=r"single letters.*--casing.*model's own folder"):
            export_to(repo, folder, tokenizer=str(path), casing="uncased")
        path = shutil.copy(path, folder)
    export_to(repo, folder, tokenizer=str(path), casing="uncased")
    assert ("mostly as unknown tokens or single letters" in caplog.text) == warns
    [check] = (c for c in read_manifest(repo / "topics/1").checks if c.name == "tokenizer")
    assert check.measured["reads_ordinary_text"] != warns


@pytest.mark.parametrize(
    ("family", "given", "options"),
    [
        ("roberta", "", {}),
        ("xlm-roberta", "tokenizer.json", {}),
        ("bert", "vocab.txt", {}),
        ("distilbert", "bare/vocab.txt", {"casing": "uncased"}),
        ("roberta", "bare/tokenizer.json", {}),
    ],
)
def test_a_checkpoint_with_no_tokenizer_takes_one(tmp_path, repo, family, given, options):
    whole = make_checkpoint(tmp_path / "whole", family)
    (whole / "bare").mkdir()
    shutil.copy(whole / "tokenizer.json", whole / "bare")
    write_vocabulary(whole / "bare", "wordpiece")
    folder = shutil.copytree(whole, tmp_path / "model", ignore=shutil.ignore_patterns("[!cm]*"))
    (folder / "merges.txt").unlink(missing_ok=True)
    with pytest.raises(BerthError, match=r"has no tokenizer.*--tokenizer"):
        export_to(repo, folder)
    export_to(repo, folder, tokenizer=str(whole / given), **options)
    with open_engine(repo) as engine:
        oracle, length = Oracle(whole, "classification"), 126 if "roberta" in family else 128
        assert_matches_transformers(predictor(engine, "model"), oracle, "classification", length)


def test_a_much_smaller_tokenizer_must_be_the_models_own(tmp_path, repo, checkpoints):
    folder = make_checkpoint(tmp_path / "model", vocab_size=600)
    with pytest.raises(BerthError, match=r"embeds many more. Check --tokenizer"):
        export_to(repo, folder, tokenizer=str(checkpoints["topics"]))
    assert str(export_to(repo, folder)) == "model@1"


def test_another_tokenizer_makes_another_version(tmp_path, repo, checkpoints):
    write_vocabulary(tmp_path, "wordpiece")
    path = tmp_path / "vocab.txt"
    options = {"repo": repo, "tokenizer": path, "casing": "uncased", "if_changed": True}
    assert berth.export(checkpoints["topics"], **options) == "topics@1"
    assert berth.export(checkpoints["topics"], **options) == "topics@1"
    path.write_text(path.read_text().replace("ferry", "barge"))
    assert berth.export(checkpoints["topics"], **options) == "topics@2"


@pytest.mark.hub
def test_a_real_cross_encoder_with_a_generic_tokenizer_keeps_its_score(tmp_path, repo):
    source = "cross-encoder/ms-marco-MiniLM-L6-v2"
    files = snapshot_download(source, allow_patterns=["*.json", "model.safetensors"])
    folder = shutil.copytree(files, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    pair = ("How many people live in Berlin?", "Berlin has 3,520,031 registered inhabitants.")
    export_to(repo, folder)
    with open_engine(repo) as engine:
        [result] = predictor(engine, "model")({"text": pair[0], "text_pair": pair[1]})
    assert result["score"] == approx(Oracle(source, "regression").logits(*pair).item(), abs=1e-4)
    assert Oracle(folder, "regression").logits(*pair).item() < result["score"] - 5
