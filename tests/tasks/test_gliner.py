"""GLiNER's span models, against the gliner package."""

import json
import shutil
import tracemalloc

import pytest

from berth.errors import BerthError, InvalidRequestError, LimitExceededError
from berth.repository.manifest import read_manifest
from berth.tasks.gliner import GlinerEntities
from berth.tasks.limits import NO_LIMITS, RequestBudget
from tests.protocols.test_oip import Client
from tests.support.checkpoints import edit_json, make_checkpoint
from tests.support.gliner_package import save_and_predict
from tests.support.parity import numbers_in
from tests.support.serving import export_to, open_engine, predictor, run_berth, running_server

TEXTS = [
    "The ferry left Oslo at dawn, and nobody on the quay was sorry to see it go.",
    "key",
    "Mail ann-marie_2@example.org <<ENT>> or call 555-0100.\nTrès bien 😀, 図書館!",
    "Every tide brings 12 new boats into the old harbour. " * 3,
]
LABELS = ["person", "old harbour", "e-mail"]
# Each request in Berth's words, and in the package's.
REQUESTS = [
    ({}, {}),
    ({"nested": True, "threshold": 0.1}, {"flat_ner": False, "threshold": 0.1}),
    ({"multi_label": True, "threshold": 0.05}, {"multi_label": True, "threshold": 0.05}),
]
SHAPE = {"hidden_size": 22, "max_width": 5, "max_len": 60}
MODELS = {
    "deberta": ("deberta-v2", SHAPE, False),
    "early": ("deberta-v2", SHAPE | {"span_mode": "marker", "num_rnn_layers": 2}, True),
    "modernbert": ("modernbert", SHAPE | {"hidden_size": 32, "num_rnn_layers": 0}, False),
    "bert": ("bert", SHAPE | {"embed_ent_token": False}, False),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each model's folder, and the package's entities for each request."""
    root = tmp_path_factory.mktemp("gliner")
    models = [
        {
            "folder": root / name,
            "encoder": make_checkpoint(
                root / f"{name}-base", family, None, max_position_embeddings=256
            ),
            "settings": settings,
            "is_early": is_early,
        }
        for name, (family, settings, is_early) in MODELS.items()
    ]
    requests = [(TEXTS, {"labels": LABELS} | theirs) for _, theirs in REQUESTS]
    found = save_and_predict(models, requests)
    return {name: (root / name, own) for name, own in zip(MODELS, found, strict=True)}


@pytest.fixture(scope="module")
def gliner_repo(tmp_path_factory, saved):
    repo = tmp_path_factory.mktemp("repo")
    for folder, _ in saved.values():
        export_to(repo, folder)
    return repo


@pytest.fixture(scope="module")
def find(gliner_repo):
    with open_engine(gliner_repo) as engine:
        yield predictor(engine, "deberta")


def by_span(entities, confidence="confidence"):
    return {(e["start"], e["end"], e["label"], e["text"]): e[confidence] for e in entities}


@pytest.mark.parametrize("backend", ["auto", "onnxruntime", "openvino", "torch"])
def test_the_packages_entities_alone_and_in_a_batch(gliner_repo, saved, backend):
    with open_engine(gliner_repo, backend=backend, device="cpu", threads=1) as engine:
        for name, (_, by_request) in saved.items():
            for (ours, _), expected in zip(REQUESTS, by_request, strict=True):
                assert any(expected) or not ours
                predict = predictor(engine, name)
                results = predict(TEXTS, labels=LABELS, **ours)
                results += predict(TEXTS[0], labels=LABELS, **ours)
                for result, theirs in zip(results, [*expected, expected[0]], strict=True):
                    assert by_span(result["entities"]) == pytest.approx(
                        by_span(theirs, "score"), abs=1e-4
                    )


def test_over_grpc_and_from_a_file(gliner_repo, find, tmp_path):
    options = {"labels": LABELS, "threshold": 0.1}
    expected = find(TEXTS[:2], **options)
    with running_server("--repo", gliner_repo, "--model", "deberta") as server:
        parameters = options | {"labels": json.dumps(LABELS)}
        reply = Client("grpc", server).infer("deberta", {"text": TEXTS[:2]}, parameters=parameters)
    assert numbers_in(list(map(json.loads, reply.as_numpy("result").ravel()))) == pytest.approx(
        numbers_in(expected)
    )
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"text": TEXTS[0]}))
    flags = ["--repo", gliner_repo, "--labels", ",".join(LABELS), "--threshold", "0.1"]
    scored = json.loads(run_berth("predict", "deberta", rows, *flags).stdout)
    assert by_span(scored["pred_entities"]) == pytest.approx(by_span(expected[0]["entities"]))


def test_export_checks_it_against_transformers(gliner_repo):
    manifest = read_manifest(gliner_repo / "modernbert/1")
    assert "transformers" in [check.name for check in manifest.checks]
    assert manifest.format == 2


def test_a_long_text_gives_each_sentences_entities(find):
    sentence = "Every tide brings 12 new boats into the old harbour."
    [one] = find(sentence, labels=LABELS, threshold=0.1)
    [many] = find(" ".join([sentence] * 40), labels=LABELS, window=20, stride=0, threshold=0.1)
    step = len(sentence) + 1
    expected = {
        (start + step * index, end + step * index, *rest): confidence
        for index in range(40)
        for (start, end, *rest), confidence in by_span(one["entities"]).items()
    }
    assert expected
    assert (by_span(many["entities"]), many["truncated"]) == (pytest.approx(expected), False)


def test_every_word_of_a_long_text_with_no_sentence_is_read_once(find):
    text = "the harbourmaster and ferryboats " * 200
    [result] = find(text, labels=LABELS, threshold=0.0)
    assert "".join(e["text"] for e in result["entities"]).replace(" ", "") == text.replace(" ", "")


def test_the_widest_span_from_any_word_lies_in_one_window(gliner_repo):
    with open_engine(gliner_repo, "deberta") as engine:
        task = engine.catalog.find("deberta").bind(GlinerEntities)
    request = task.request_type(inputs="", labels=["key"])
    rows = task.encode("xqxqxqxqxq " * 50, request, RequestBudget(NO_LIMITS)).rows
    widest = [row.offsets[row.mask_positions[1:], 0].tolist() for row in rows]
    fitting = {start for starts in widest for start in starts[: 1 - SHAPE["max_width"]]}
    assert fitting == set(range(0, 11 * (51 - SHAPE["max_width"]), 11))


def test_a_word_longer_than_a_window_is_truncated_and_whole_in_the_result(find):
    word = "xq" * 40
    [result] = find(f"{word} " + "the key " * 60, labels=["key"], threshold=0.0)
    assert (result["truncated"], result["entities"][0]["text"][:80]) == (True, word)


def test_a_long_texts_outputs_do_not_pile_up(find):
    text = "The key is under the mat. " * 8000
    tracemalloc.start()
    find(text, labels=["key"], threshold=1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    all_outputs = 7 * 8000 * (3 * 4 * SHAPE["hidden_size"] + 1) * 4
    assert peak < all_outputs / 2


def test_thresholds_by_label_and_ignored_labels(find):
    [every] = find(TEXTS[0], labels=LABELS, threshold=0.0)
    label = every["entities"][0]["label"]
    [ignoring] = find(TEXTS[0], labels=LABELS, threshold=0.0, ignore_labels=[label])
    assert ignoring["entities"] == [e for e in every["entities"] if e["label"] != label]
    [raised] = find(TEXTS[0], labels=LABELS, threshold={label: 1.0})
    assert label not in [entity["label"] for entity in raised["entities"]]


def test_a_text_with_no_word_has_no_entity(find):
    assert find(["", " \n"], labels=LABELS) == [{"entities": [], "truncated": False}] * 2


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({}, "labels"),
        ({"labels": ["a", "a"]}, "labels"),
        ({"labels": ["a"], "threshold": {"b": 0.5}}, "threshold"),
        ({"labels": ["a"], "aggregation": "none"}, "aggregation"),
    ],
)
def test_a_bad_request_names_its_field(find, options, field):
    with pytest.raises(InvalidRequestError) as raised:
        find("The key.", **options)
    assert raised.value.field == field


def test_labels_that_fill_the_row_are_refused(find):
    with pytest.raises(LimitExceededError):
        find("The key.", labels=[f"{'x ' * 90}{index}" for index in range(30)])


def test_a_tagger_takes_no_labels(engine):
    with pytest.raises(InvalidRequestError) as raised:
        predictor(engine, "entities")("The key.", labels=["person"])
    assert raised.value.field == "labels"


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_reduced_precision_with_stored_labels(saved, repo, precision):
    folder, [_, expected, _] = saved["deberta"]
    export_to(
        repo,
        folder,
        precision=precision,
        min_agreement=0.5,
        defaults={"labels": LABELS, **REQUESTS[1][0]},
    )
    with open_engine(repo) as engine:
        [result] = predictor(engine, "deberta")(TEXTS[0])
    ours, theirs = by_span(result["entities"]), by_span(expected[0], "score")
    assert len(ours.keys() & theirs.keys()) >= len(theirs) / 2 > 0


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ({"span_mode": "token_level"}, "token-level"),
        ({"span_mode": "markerV1"}, "span_mode is 'markerV1'"),
        ({"labels_encoder": "BAAI/bge-small-en"}, "bi-encoder"),
        ({"labels_decoder": "gpt2"}, "decoder of labels"),
        ({"relations_layer": "dot"}, "relation extractor"),
        ({"post_fusion_schema": "l2t"}, "poly-encoder"),
        ({"words_splitter_type": "jieba"}, "words_splitter_type is 'jieba'"),
        ({"encoder_config": {"model_type": "qwen2"}}, "built on qwen2"),
    ],
)
def test_other_variants_are_refused_by_name_with_no_weights(saved, tmp_path, repo, setting, name):
    (folder := tmp_path / "model").mkdir()
    shutil.copy(saved["deberta"][0] / "gliner_config.json", folder)
    edit_json(folder / "gliner_config.json", **setting)
    with pytest.raises(BerthError, match=name):
        export_to(repo, folder)
