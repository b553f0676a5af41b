"""Replies that are large, or that their clients are slow to take, against a real server."""

import json
import socket
import ssl
from contextlib import suppress
from http.client import HTTPResponse

import grpc
import numpy as np
import pytest
import trustme
from tritonclient.grpc import InferenceServerClient, InferInput, service_pb2
from tritonclient.utils import InferenceServerException

from tests.support.serving import running_server, wait_until

PENDING = "berth_pending_reply_bytes"
INFER = "/inference.GRPCInferenceService/ModelInfer"


def spread(spaces):
    """21 words, whose 100 best answers together hold the spaces some 30 times."""
    return {"question": "Where?", "context": (" " * (spaces // 20)).join(["key"] * 21)}


LARGE = {"model": "answers", "inputs": spread(400_000), "top_k": 100}


def test_answers_that_repeat_a_large_context_are_refused(server):
    reply = server.post("/v1/answer", json=LARGE | {"inputs": spread(3_800_000)})
    assert (reply.status_code, reply.json()["code"]) == (422, "limit_exceeded")
    assert "--max-reply-bytes" in reply.json()["error"]
    assert server.metric(PENDING) == 0


def test_a_large_reply_arrives_whole(server):
    [result] = server.post("/v1/answer", json=LARGE).json()["results"]
    context = LARGE["inputs"]["context"]
    assert [a["text"] == context[a["start"] : a["end"]] for a in result["answers"]] == [True] * 100
    wait_until(lambda: server.metric(PENDING) == 0)


@pytest.fixture(scope="module")
def terse(tiny_repo):
    with running_server("--repo", tiny_repo, "--max-reply-bytes=3000") as server:
        yield server


def tensor(count):
    return {
        "inputs": [{"name": "text", "datatype": "BYTES", "shape": [count], "data": ["a"] * count}]
    }


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/classify", lambda n: {"model": "topics", "inputs": ["a"] * n}),
        ("/v1/regress", lambda n: {"model": "score", "inputs": ["a"] * n}),
        ("/v1/zero-shot", lambda n: {"inputs": "a", "labels": [f"{i}" for i in range(n)]}),
        ("/v1/answer", lambda n: {"model": "answers", "inputs": spread(20), "top_k": n}),
        ("/v1/fill-mask", lambda n: {"inputs": "[MASK]", "top_k": n}),
        (
            "/v1/entities",
            lambda n: {"inputs": "a " * n, "aggregation": "none", "ignore_labels": []},
        ),
        ("/v1/embed", lambda n: {"inputs": ["a"] * n}),
        ("/v1/embeddings", lambda n: {"input": ["a"] * n}),
        ("/models/masks", lambda n: {"inputs": "[MASK]" + " " * 10 * n}),
        (
            "/v1/rerank",
            lambda n: {
                "model": "score",
                "query": "a",
                "documents": [{"text": "a", "more": "a" * 40 * n}],
                "return_documents": True,
            },
        ),
        ("/v2/models/vectors/infer", tensor),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_limit_holds_on_every_route(terse, path, body):
    assert terse.post(path, json=body(1)).status_code == 200
    reply = terse.post(path, json=body(100))
    assert reply.status_code == 422
    assert "--max-reply-bytes" in reply.text


@pytest.mark.parametrize("count", [7, 100], ids=["with its columns", "results alone"])
def test_the_limit_holds_over_grpc(terse, count):
    text = InferInput("text", [count], "BYTES").set_data_from_numpy(np.array(["a"] * count, object))
    with (
        InferenceServerClient(terse.grpc_address) as client,
        pytest.raises(InferenceServerException, match="--max-reply-bytes"),
    ):
        client.infer("vectors", [text])


@pytest.fixture(scope="module")
def crowded(tiny_repo):
    flags = ["--model=answers", "--max-pending-reply-bytes=1000000"]
    with running_server("--repo", tiny_repo, *flags) as server:
        yield server


def send_large(address, wrap=lambda link: link, then=b""):
    link, body = socket.socket(), json.dumps(LARGE).encode()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    link.settimeout(60)
    link.connect(address)
    link = wrap(link)
    link.sendall(
        b"POST /v1/answer HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body) + body + then
    )
    reply = HTTPResponse(link)
    reply.begin()
    return link, reply


def assert_only_small_replies_pass(server):
    refused = server.post("/v1/answer", json=LARGE)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert refused.json()["code"] == "overloaded"
    assert "--max-pending-reply-bytes" in refused.json()["error"]
    assert server.post("/v1/answer", json={"inputs": spread(20)}).status_code == 200


@pytest.mark.parametrize(
    "then", [b"", b"GET /health/live HTTP/1.1\r\n\r\n"], ids=["alone", "pipelined"]
)
@pytest.mark.parametrize("ending", ["reads", "leaves"])
def test_replies_that_wait_for_an_http_client_are_bounded(crowded, ending, then):
    link, reply = send_large((crowded.base_url.host, crowded.base_url.port), then=then)
    with link, reply:
        assert crowded.metric(PENDING) == reply.length
        assert_only_small_replies_pass(crowded)
        if ending == "reads":
            assert len(json.load(reply)["results"][0]["answers"]) == 100
    wait_until(lambda: crowded.metric(PENDING) == 0)
    crowded.get("/health/live")  # A fault is logged just after the reply's bytes are released.
    assert "ERROR" not in crowded.log


@pytest.mark.parametrize("ending", ["reads", "leaves"])
def test_replies_that_wait_for_a_grpc_client_are_bounded(crowded, ending):
    inputs = [
        {"name": n, "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [t.encode()]}}
        for n, t in LARGE["inputs"].items()
    ]
    request = service_pb2.ModelInferRequest(
        model_name="answers", inputs=inputs, parameters={"top_k": {"int64_param": 100}}
    )
    answered = 'berth_requests_total{code="ok"'
    before = crowded.metric(answered)
    options = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(crowded.grpc_address, options) as channel:
        # As a stream, so that the client takes nothing until it is asked to.
        call = channel.unary_stream(INFER)(request.SerializeToString())
        wait_until(lambda: crowded.metric(answered) > before)
        assert_only_small_replies_pass(crowded)
        if ending == "reads":
            assert len(next(call)) > 1_000_000
    wait_until(lambda: crowded.metric(PENDING) == 0)


@pytest.mark.parametrize("tls", [False, True])
def test_a_client_that_trickles_is_cut_off(tiny_repo, tmp_path, tls):
    flags, context = ["--model=answers", "--read-timeout=1"], ssl.create_default_context()
    if tls:
        authority = trustme.CA()
        authority.configure_trust(context)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            pem := tmp_path / "server.pem"
        )
        flags += [f"--tls-cert-file={pem}", f"--tls-key-file={pem}"]

    def wrap(link):
        return context.wrap_socket(link, server_hostname="127.0.0.1") if tls else link

    with running_server("--repo", tiny_repo, *flags) as server:
        link, reply = send_large((server.base_url.host, server.base_url.port), wrap)
        with link, reply, suppress(OSError):
            wait_until(lambda: not reply.read(65_536))
        assert reply.length > 0


@pytest.mark.parametrize(
    ("path", "body", "values"),
    [
        ("/v1/embed", {"inputs": "a"}, lambda reply: reply["results"][0]["embedding"]),
        ("/v1/embeddings", {"input": "a"}, lambda reply: reply["data"][0]["embedding"]),
        ("/embed", {"inputs": "a"}, lambda reply: reply[0]),
        ("/embed_sparse", {"inputs": "a"}, lambda reply: [term["value"] for term in reply[0]]),
        ("/models/vectors", {"inputs": "a"}, lambda reply: reply),
        ("/v2/models/vectors/infer", tensor(2), lambda reply: reply["outputs"][1]["data"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_vectors_are_written_with_the_shortest_digits_of_a_float32(server, path, body, values):
    written = values(server.post(path, json=body).json())
    assert written
    assert written == [float(str(np.float32(value))) for value in written]
