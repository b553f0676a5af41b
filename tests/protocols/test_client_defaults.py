"""What frameworks send when nobody has configured them. tests/frameworks runs the real ones."""

import pytest
from pytest import approx

from tests.protocols.refusals import blamed
from tests.support.serving import running_server


def embed(server, inputs, **fields):
    return server.post("/v1/embeddings", json={"model": "vectors", "input": inputs, **fields})


@pytest.mark.parametrize(
    "inputs", [[1, 2], [[1, 2]], [[7] * 300] * 1000, [7] * 50_000], ids=lambda ids: len(ids)
)
def test_token_arrays_name_langchains_setting_at_any_size(server, inputs):
    reply = embed(server, inputs)
    assert reply.status_code == 422
    assert "check_embedding_ctx_length=False" in reply.json()["error"]["message"]


def test_too_many_texts_are_not_taken_for_token_arrays(server):
    assert "--max-inputs" in embed(server, ['"input": [1'] * 50_000).json()["detail"]


def test_openais_largest_batch_is_answered_in_order(server):
    texts = ["the key", "rain " * 200, "a cat"]
    few, many = (embed(server, own, overflow="truncate") for own in (texts, (texts * 683)[:2048]))
    few = few.json()
    assert many.headers["X-Berth-Truncated"] == "683"
    data = many.json()["data"]
    assert [row["index"] for row in data] == list(range(2048))
    for index in (0, 1023, 1024, 1025, 2047):
        assert data[index]["embedding"] == approx(few["data"][index % 3]["embedding"], abs=1e-5)
    last = embed(server, texts[2]).json()
    tokens = 683 * few["usage"]["total_tokens"] - last["usage"]["total_tokens"]
    assert many.json()["usage"]["total_tokens"] == tokens


def test_errors_in_a_large_batch_name_the_place_and_the_limit(server):
    assert embed(server, ["a"] * 1500 + [None]).json()["detail"].startswith("input[1500]: ")
    assert embed(server, ["a"] * 2049).json()["error"]["code"] == "limit_exceeded"


def test_a_limit_that_was_set_holds_on_openais_route(tiny_repo):
    with running_server("--repo", tiny_repo, "--model=vectors", "--max-inputs=4") as server:
        error = embed(server, ["a"] * 5).json()["error"]
        assert error["code"] == "limit_exceeded"
        assert "--max-inputs" in blamed(error["message"])


def test_normalize_false_on_hugging_faces_route_adds_no_step(server):
    plain, asked = (
        server.post("/models/vectors", json={"inputs": "the key", **fields}).raise_for_status()
        for fields in ({}, {"normalize": False, "truncate": True})
    )
    assert asked.json() == plain.json()


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/v2/rerank"])
def test_jinas_clients_find_the_cause_in_detail(server, path):
    body = {"model": "absent", "input": "a", "query": "a", "documents": ["b"]}
    error = server.post(path, json=body).json()
    assert error["detail"] == error.get("error", error)["message"]
    assert "absent" in error["detail"]
