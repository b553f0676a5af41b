"""Clients that are slow, many or large, against a real server."""

import json
import select
import socket
from contextlib import ExitStack
from http.client import HTTPResponse

import grpc
import psutil
import pytest

from tests.support.serving import running_server, wait_until

INFER = "/inference.GRPCInferenceService/ModelInfer"
POST = b"POST /v1/fill-mask HTTP/1.1\r\nHost: berth\r\n"


@pytest.fixture(scope="module")
def strict(tiny_repo):
    with running_server("--repo", tiny_repo, "--model=masks", "--read-timeout=1") as server:
        yield server


@pytest.fixture(scope="module")
def patient(tiny_repo):
    with running_server("--repo", tiny_repo, "--model=masks", "--max-json-depth=8") as server:
        yield server


def connect(server):
    return socket.create_connection((server.base_url.host, server.base_url.port), timeout=60)


def post(body):
    content = json.dumps(body).encode()
    return POST + b"Content-Length: %d\r\n\r\n" % len(content) + content


def reply_on(link):
    reply = HTTPResponse(link)
    reply.begin()
    return reply.status, json.loads(reply.read())


def test_a_short_reply_arrives_whole_and_only_its_head_waits_for_its_body(patient):
    head, _, body = post({"inputs": "[MASK]"}).partition(b"\r\n\r\n")
    with connect(patient) as link:
        link.sendall(b"HEAD /health/live HTTP/1.1\r\n\r\n")
        assert link.recv(65536).startswith(b"HTTP/1.1 200 ")
        link.sendall(head + b"\r\nExpect: 100-continue\r\n\r\n")
        assert link.recv(65536) == b"HTTP/1.1 100 Continue\r\n\r\n"
        link.sendall(body)
        packet = link.recv(65536)
        assert packet.startswith(b"HTTP/1.1 200 ")
        assert packet.endswith(b"}")


def test_clients_that_stall_are_cut_off(strict):
    whole = post({"inputs": "[MASK]"})
    with ExitStack() as stack:
        silent, in_headers, in_body, after = (stack.enter_context(connect(strict)) for _ in "1234")
        in_headers.sendall(POST)
        in_body.sendall(whole[:-1])
        after.sendall(whole)
        assert reply_on(after)[0] == 200
        after.sendall(b"\r\n")
        for link in (in_headers, in_body, after):
            status, error = reply_on(link)
            assert (status, error["code"]) == (408, "slow_client")
            assert "--read-timeout" in error["error"]
        assert [link.recv(1) for link in (silent, in_headers, in_body, after)] == [b""] * 4
    wait_until(lambda: strict.metric('berth_requests_total{code="slow_client"') == 3)
    assert "Traceback" not in strict.log


def test_a_client_that_takes_no_reply_is_cut_off(strict):
    with connect(strict) as link:
        link.sendall(post({"inputs": ["[MASK] " * 8] * 125, "top_k": 100}) * 2)
        port = link.getsockname()[1]

        def connected():
            links = psutil.Process(strict.process.pid).net_connections()
            return any(link.raddr and link.raddr.port == port for link in links)

        wait_until(connected)
        wait_until(lambda: not connected())
        assert strict.metric('berth_requests_total{code="ok"')


def test_a_grpc_message_that_never_comes_is_given_up(strict):
    def nothing():
        wait_until(lambda: ended)
        yield from ()

    ended = []
    with grpc.insecure_channel(strict.grpc_address) as channel:
        call = channel.stream_unary(INFER).future(nothing())
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        ended.append(True)
        assert "--read-timeout" in call.details()


def test_a_grpc_message_that_is_broken_or_missing_is_refused(patient):
    with grpc.insecure_channel(patient.grpc_address) as channel:
        for message in (
            channel.unary_unary(INFER).future(b"\xff"),
            channel.stream_unary(INFER).future(iter([])),
        ):
            assert message.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("in_trailers", [False, True])
def test_headers_without_end_are_refused(patient, in_trailers):
    with connect(patient) as link:
        link.sendall(POST)
        if in_trailers:
            link.sendall(
                b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n"
            )
            link.recv(1, socket.MSG_PEEK)  # What is read together with the body is not counted.
        link.sendall(b"X-Filler: " + b"a" * 65_536)
        assert reply_on(link)[0] == 431


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_brackets_outside_strings_are_nesting(patient, encoding):
    def error(body):
        content = json.dumps(body, ensure_ascii=False).encode(encoding)
        return patient.post("/v1/fill-mask", content=content).json().get("error", "")

    assert (
        error({"inputs": ['\\"[[[[[[[[[[ [MASK] \\', "孛孛孛孛孛孛孛孛孛{{{{{{{{{ [MASK]"]}) == ""
    )
    assert error({"inputs": "[MASK]", "a": [[[[[[[]]]]]]]}) == "a: unknown field"
    assert "--max-json-depth" in error({"inputs": "[MASK]", "a": [[[[[[[[]]]]]]]]})
    assert "--max-inputs" in error({"inputs": "[MASK]", "a": [[]] * 20_000})
    assert "--max-inputs" in error({"inputs": "[MASK]"} | dict.fromkeys(range(40_000), 0))


def test_a_list_in_a_parameter_has_the_same_limits(patient):
    body = {"inputs": [], "parameters": {"targets": json.dumps([[]] * 20_000)}}
    error = patient.post("/v2/models/masks/infer", json=body).json()
    assert error["code"] == "limit_exceeded"
    assert "--max-inputs" in error["error"]


@pytest.mark.parametrize("split", [False, True])
def test_an_offer_to_upgrade_is_ignored(patient, split):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    request = post({"inputs": "[MASK]"}).replace(POST, POST + offer)
    with connect(patient) as link:
        for _ in range(2):
            head, gap, body = request.partition(b"\r\n\r\n")
            link.sendall(head + gap + (b"" if split else body))
            patient.get("/health/live")
            link.sendall(body if split else b"")
            assert reply_on(link)[0] == 200


def test_past_the_limit_of_connections_only_health_is_answered(tiny_repo):
    with running_server("--repo", tiny_repo, "--model=masks", "--max-connections=1") as server:
        with connect(server) as first:
            first.sendall(post({"inputs": "[MASK]"}))
            assert reply_on(first)[0] == 200
            first.sendall(POST)
            refused = server.post("/v1/fill-mask", json={"inputs": "[MASK]"})
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert server.get("/health/ready").status_code == 200
        wait_until(lambda: server.post("/v1/fill-mask", json={"inputs": "[MASK]"}).is_success)


def test_bodies_in_progress_are_bounded_but_small_ones_pass(tiny_repo):
    large = {"inputs": "[MASK]" + " " * 60_000}
    with running_server("--repo", tiny_repo, "--model=masks", "--max-pending-bytes=1") as server:

        def status(body):
            return server.post("/v1/fill-mask", json=body).status_code

        with connect(server) as one, connect(server) as other:
            for link in (one, other):
                link.sendall(post(large)[:-1])
            # Either may be read first. That one stays in progress.
            [refused], _, _ = select.select([one, other], [], [], 60)
            assert reply_on(refused)[0] == 429
            assert status(large) == 429
            assert status({"inputs": "[MASK]"}) == 200
        wait_until(lambda: status(large) == 200)
