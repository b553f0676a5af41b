"""On another service's route, a field that would change the answer is honoured or refused."""

import json
import math

import numpy as np
import pytest
from pytest import approx

from tests.protocols.refusals import blamed
from tests.support.checkpoints import edit_json, make_checkpoint
from tests.support.commands import rounded
from tests.support.parity import numbers_in
from tests.support.serving import export_to, running_server

LONG = "rain " * 600
CUT = {"overflow": "truncate"}
ROUTES = {
    "openai": ("/v1/embeddings", lambda text: {"model": "vectors", "input": text}),
    "cohere 1": ("/v1/rerank", lambda text: {"model": "score", "query": "a", "documents": [text]}),
    "cohere 2": ("/v2/rerank", lambda text: {"model": "score", "query": "a", "documents": [text]}),
    "features": ("/models/vectors", lambda text: {"inputs": text}),
    "classify": ("/models/topics", lambda text: {"inputs": text}),
    "regress": ("/models/score", lambda text: {"inputs": text}),
    "zero-shot": ("/models/nli", lambda text: {"inputs": text, "candidate_labels": "a,b"}),
    "masks": ("/models/masks", lambda text: {"inputs": f"[MASK] {text}"}),
    "answers": ("/models/answers", lambda text: {"inputs": {"question": text, "context": "a key"}}),
    "entities": ("/models/entities", lambda text: {"inputs": text}),
}


@pytest.fixture
def ask(server):
    def ask(route, text="the key", **fields):
        path, body = ROUTES[route]
        return server.post(path, json=body(text) | fields, headers={"X-Request-ID": "same"})

    return ask


@pytest.mark.parametrize("route", [route for route in ROUTES if route != "entities"])
@pytest.mark.parametrize("field", [{"overflow": "error"}, {"truncate": False}], ids=str)
def test_truncation_can_be_forbidden(ask, route, field):
    assert ask(route, **field).json() == ask(route).json()
    assert ask(route, LONG, truncate=True).headers["X-Berth-Truncated"] == "1"
    assert ("X-Berth-Truncated" in ask(route, LONG).headers) == (route in ("masks", "answers"))
    refused = ask(route, LONG, **field)
    assert refused.status_code == 422
    assert "limit_exceeded" in refused.text


def test_windows_are_honoured_where_the_task_has_them(ask, server):
    native = {"model": "score", "inputs": LONG, "overflow": "window"}
    [expected] = server.post("/v1/regress", json=native).json()["results"]
    [[found]] = ask("regress", LONG, parameters={"overflow": "window"}).json()
    assert found["score"] == approx(expected["score"])


@pytest.mark.parametrize("route", ["classify", "zero-shot", "features"])
def test_a_text_can_lose_its_start(ask, route):
    end = "key " * 200
    cut = ask(route, end, truncate=True).json()
    assert ask(route, LONG + end, truncation_direction="Left").json() == cut


def test_windows_may_be_limited(ask):
    for fields in ({"overflow": "window"}, {"truncation": True}):
        reply = ask("cohere 1", LONG, max_chunks_per_doc=2, **fields).raise_for_status()
        assert reply.headers["X-Berth-Truncated"] == "1"
    assert ask("cohere 1", LONG, max_chunks_per_doc=2, truncation=False).status_code == 422
    assert "X-Berth-Truncated" not in ask("cohere 1", LONG, max_chunks_per_doc=9).headers


@pytest.mark.parametrize("field", [{"raw_scores": True}, {"normalize": False}], ids=str)
def test_rerank_gives_raw_scores(ask, field):
    plain, raw = (ask("cohere 2", **f).json()["results"][0]["relevance_score"] for f in ({}, field))
    assert 1 / (1 + math.exp(-raw)) == approx(plain)


def test_fields_in_other_spellings_are_honoured(ask):
    def same(route, one, other):
        return ask(route, **one).json() == ask(route, **other).json() != ask(route).json()

    assert same("classify", {"raw_scores": True}, {"function_to_apply": "none"})
    assert same("openai", {"output_dimension": 3}, {"dimensions": 3})
    assert same("features", {"prompt": "where is "}, {"prompt_name": "query"})
    assert same("answers", {"max_answer_length": 1, "top_k": 3}, {"max_answer_len": 1, "top_k": 3})
    assert same("entities", {"aggregation": "none"}, {"aggregation_strategy": "none"})
    assert len(ask("cohere 1", documents=["a", "b"], top_k=1).json()["results"]) == 1


def test_normalize_is_honoured_on_openais_route(tmp_path, repo):
    folder = make_checkpoint(tmp_path / "plain", task="embedding")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(modules[:2]))
    edit_json(folder / "config_sentence_transformers.json", prompts={})
    export_to(repo, folder)
    with running_server("--repo", repo) as server:

        def length(**fields):
            reply = server.post("/v1/embeddings", json={"input": "the key", **fields})
            return np.linalg.norm(reply.raise_for_status().json()["data"][0]["embedding"])

        assert length(normalize=True) == length(normalized=True) == approx(1)
        assert length(normalize=False) == length(input_type="query") == length() != approx(1)


@pytest.mark.parametrize(
    ("route", "name", "value"),
    [
        ("openai", "normalize", False),
        ("openai", "raw_scores", True),
        ("openai", "input_type", "clustering"),
        ("openai", "embedding_type", "binary"),
        ("openai", "late_chunking", True),
        ("cohere 2", "instruction", "Find the key."),
        ("classify", "normalize", False),
        ("classify", "threshold", 0.2),
        ("zero-shot", "threshold", {"a": 0.2}),
        ("entities", "threshold", 0.2),
        ("answers", "window", 16),
        ("openai", "return_windows", True),
        ("cohere 1", "return_windows", True),
        ("classify", "return_all_scores", False),
        ("classify", "labels", ["a", "b"]),
        ("classify", "multi_label", True),
        ("classify", "text_pair", "b"),
        ("regress", "query", "a"),
        ("zero-shot", "raw_scores", True),
        ("entities", "top_k", 1),
        ("masks", "tokenizer_kwargs", {"stride": 4}),
        ("entities", "grouped_entities", False),
        ("entities", "ignore_subwords", False),
        ("entities", "ignore_labels", ["loc"]),
        ("entities", "function_to_apply", "none"),
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_named(ask, route, name, value):
    reply = ask(route, **{name: value})
    assert reply.status_code == 422
    assert f'"{name}: ' in reply.text


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        ("openai", {"truncate": "START"}, "truncate"),
        ("openai", {"truncate_prompt_tokens": 16}, "truncate_prompt_tokens"),
        ("masks", {"overflow": "window"}, "overflow"),
        ("cohere 1", {"truncation": "only_first"}, "truncation"),
        ("answers", {"truncation_direction": "left"}, "truncation_direction"),
        ("classify", {"truncation": True, "max_length": 16}, "max_length"),
        ("entities", {"max_length": 16}, "max_length"),
        ("masks", {"tokenizer_kwargs": {"truncation": True, "max_length": 16}}, "max_length"),
    ],
    ids=str,
)
def test_another_way_to_truncate_is_refused_only_for_a_long_input(ask, route, fields, name):
    assert ask(route, **fields).json() == ask(route).json()
    reply = ask(route, LONG, **fields)
    assert reply.status_code == 422
    assert "[0]: " in reply.text
    assert name in reply.text


@pytest.mark.parametrize(
    ("route", "own", "agreeing"),
    [
        ("entities", {"aggregation_strategy": "none"}, {"grouped_entities": False}),
        ("entities", {"aggregation_strategy": "simple"}, {"ignore_subwords": False}),
        ("entities", {}, {"grouped_entities": True, "ignore_subwords": True}),
        ("classify", {"top_k": 1}, {"return_all_scores": False}),
        ("classify", CUT, {"truncation": "only_first", "threshold": 0}),
        ("regress", {}, {"return_all_scores": False, "topk": 1}),
        ("zero-shot", CUT, {"truncation": "only_first", "top_k": 2, "multi_class": False}),
        ("answers", {}, {"truncation": "only_second", "topk": 1}),
        ("answers", {}, {"max_length": 4096}),
        ("answers", {"top_k": 2}, {"top_k": None, "topk": 2}),
        ("masks", {}, {"tokenizer_kwargs": {"truncation": True}}),
        ("cohere 2", CUT, {"truncation": "only_second"}),
        ("openai", {"prompt_name": "query"}, {"input_type": "query"}),
    ],
    ids=str,
)
def test_a_value_that_agrees_with_what_is_done_passes(ask, route, own, agreeing):
    reply = ask(route, LONG, **own | agreeing).raise_for_status()
    assert reply.json() == rounded(ask(route, LONG, **own).json())


def test_two_spellings_that_disagree_are_refused(ask):
    assert blamed(ask("answers", stride=1, doc_stride=2).json()["error"]) == {"doc_stride"}
    assert ask("openai", normalize=True, normalized=True).status_code == 200
    both = {"truncation": False, "tokenizer_kwargs": {"truncation": True}}
    assert blamed(ask("masks", LONG, **both).json()["error"]) == {"truncation"}


def test_truncation_fields_as_text(ask):
    assert ask("openai", LONG, truncate="yes").status_code == 200
    assert ask("openai", LONG, truncate="no").status_code == 422
    assert ask("openai", max_length="2").status_code == 422


@pytest.mark.parametrize("route", ROUTES)
def test_fields_that_change_nothing_pass(ask, route):
    defaults = {
        "user": "u",
        "priority": 1,
        "options": {"wait_for_model": True, "use_cache": False},
        "padding": True,
        "truncation": True,
        "truncate": "END",
        "truncation_direction": "Right",
        "raw_scores": False,
        "late_chunking": False,
        "embedding_type": "float",
        "instruction": None,
        **({} if route == "answers" else {"max_length": 512}),
    }
    reply = ask(route, **defaults).raise_for_status()
    assert numbers_in(reply.json()) == approx(numbers_in(ask(route).json()))


@pytest.mark.parametrize("value", [rb'"\ud83d"', b"9" * 30], ids=["surrogate", "huge integer"])
def test_a_field_that_cannot_be_sent_back_is_refused_before_the_model_runs(server, value):
    body = b'{"model": "score", "query": "a", "documents": [{"text": "b", "c": %b}]' % value
    assert server.post("/v1/rerank", content=body + b"}").status_code == 200
    reply = server.post("/v1/rerank", content=body + b', "return_documents": true}')
    assert (reply.status_code, reply.json()["code"]) == (422, "invalid_request")
    assert blamed(reply.json()["message"]) == {"documents[0]"}
    assert "inference" not in reply.headers["Server-Timing"]
