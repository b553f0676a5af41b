"""A key with patterns must get what a server that had only its models would answer."""

import json
import re
import shutil
from contextlib import ExitStack, closing
from functools import cache

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2

from berth.engine.restricted import RestrictedEngine
from berth.protocols.oip.grpc_service import InferenceService
from berth.server.app import api_endpoints
from berth.server.gateway import Gateway
from berth.server.pages import page_endpoints
from berth.server.settings import GatewaySettings
from tests.protocols.test_oip_wire import stub, typed_request
from tests.support.checkpoints import edit_json
from tests.support.releases import publish_copy
from tests.support.serving import open_engine, running_server, wait_until

TEAM, ADMIN, NOBODY = (f"key-of-{name:-<12}" for name in ("team", "admin", "nobody"))
KEYS = f"team {TEAM} topics vec*\nhidden-admin {ADMIN}\nnobody {NOBODY} absent\n"
OWN = {"topics": "topics", "vectors": "vectors"}
# With each of these, a request that names no model would fit several, or only a hidden one.
OTHERS = {
    "topics-hidden": "topics",
    "hidden-vectors": "vectors",
    "hidden-score": "score",
    "hidden-masks": "masks",
    "hidden-broken": "topics",
}
NAMES = [
    None,
    *("topics", "topics@1", "acme/topics", "vectors"),
    *("topics-hidden", "topics-hidden@1", "hidden-score", "acme/score"),
    *("topics-hidden@2", "topics-hidden@9", "hidden-broken", "hidden-broken@1", "missing"),
]
API = api_endpoints(GatewaySettings())
ENDPOINTS = [*API, *page_endpoints(API, needs_key=True)]
# These depend on --workers, and on what --max-memory has loaded.
VARYING = re.compile(r'"(loaded|backend|tokenization_workers|max_batch_\w+)":"?\w+')


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def repository_of(root, tiny_repo, models):
    for name, original in models.items():
        publish_copy(root, tiny_repo / original / "1", name)
        manifest = root / name / "1" / "manifest.json"
        source = json.loads(manifest.read_text())["source"] | {"id": f"acme/{original}"}
        edit_json(manifest, source=source)
    return root


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    (file := tmp_path_factory.mktemp("keys") / "keys").write_text(KEYS)
    return file


@pytest.fixture(scope="module")
def shared_repo(tmp_path_factory, tiny_repo):
    root = repository_of(tmp_path_factory.mktemp("shared"), tiny_repo, OWN | OTHERS)
    publish_copy(root, tiny_repo / "topics" / "1", "topics-hidden", staged=True)
    (root / "hidden-broken" / "1" / "manifest.json").write_text("{")
    return root


@pytest.fixture(scope="module")
def alone(tmp_path_factory, tiny_repo):
    """The reference: a server with only the team's models, and no patterns."""
    root = repository_of(tmp_path_factory.mktemp("alone"), tiny_repo, OWN)
    with running_server("--repo", root, f"--api-key={TEAM}") as server:
        yield server


@pytest.fixture(
    scope="module", params=[[], ["--workers=2", "--max-memory=2GB"]], ids=["plain", "workers"]
)
def shared(request, shared_repo, keys):
    flags = [f"--api-key-file={keys}", "--metrics-port=0", *request.param]
    with running_server("--repo", shared_repo, *flags) as server:
        yield server


@cache
def example_of(request_type):
    schema = getattr(request_type, "model_json_schema", dict)()
    example = schema.get("examples", [{"inputs": "the key"}])[0]
    return {name: value for name, value in example.items() if name != "model"}


def answer(server, endpoint, name, key):
    """The endpoint's answer when `name` is in its path, or else in its body."""
    in_path, _, version = name.partition("@") if "{version}" in endpoint.path else (name, "", "")
    path = re.sub(r"\{name.*?\}", in_path or "", endpoint.path).replace("{version}", version or "1")
    body = None
    if endpoint.method == "POST":
        body = example_of(endpoint.request_type)
        if name and path == endpoint.path:
            body = body | {"model": name}
    reply = server.request(endpoint.method, path, json=body, headers=bearer(key))
    text = VARYING.sub("", re.sub(r'"id":"[0-9a-f-]{32,}"', "", reply.text))
    return reply.status_code, reply.headers.get("x-berth-model"), text


def names_for(endpoint):
    if "{" in endpoint.path:
        return NAMES[1:]
    return NAMES if endpoint.method == "POST" else [None]


def test_every_endpoint_answers_as_if_the_other_models_did_not_exist(shared, alone):
    for endpoint in ENDPOINTS:
        if endpoint.path == "/metrics":
            continue
        for name in names_for(endpoint):
            expected = answer(alone, endpoint, name, TEAM)
            assert answer(shared, endpoint, name, TEAM) == expected, (endpoint.path, name)


def test_the_walk_would_reach_the_other_models_with_a_key_that_may(shared):
    for endpoint in API:
        if endpoint.is_supported and (endpoint.method == "POST" or "{" in endpoint.path):
            pairs = (
                [answer(shared, endpoint, name, key) for key in (TEAM, ADMIN)]
                for name in ("topics-hidden", "hidden-vectors", "hidden-score")
            )
            assert any(team != admin for team, admin in pairs), endpoint.path
    for name in ("topics-hidden@2", "acme/score"):
        statuses = [shared.get(f"/v1/models/{name}", headers=bearer(k)) for k in (TEAM, ADMIN)]
        assert [reply.status_code for reply in statuses] == [404, 200]


def test_a_caller_with_no_key_gets_only_pages_and_probes(shared):
    for endpoint in ENDPOINTS:
        status, _, text = answer(shared, endpoint, "topics-hidden", "wrong")
        assert status == (200 if endpoint.purpose.is_public else 401), endpoint.path
        assert not any(name in text for name in OTHERS), endpoint.path


def grpc_answer(channel, method, name, key):
    name, _, version = name.partition("@")
    request = getattr(service_pb2, f"{method}Request")()
    if method == "ModelInfer":
        request = typed_request(name, ["the key"], model_version=version)
    elif method.startswith("Model"):
        request.name, request.version = name, version
    call = getattr(stub(channel), method).future(request, 60, [("authorization", f"Bearer {key}")])
    return (call.code(), call.details()) if call.exception() else call.result()


def test_every_grpc_method_answers_as_if_the_other_models_did_not_exist(shared, alone):
    with ExitStack() as stack:
        ours, theirs = (
            stack.enter_context(grpc.insecure_channel(s.grpc_address)) for s in (shared, alone)
        )
        for method in (name for name in vars(InferenceService) if not name.startswith("_")):
            for name in NAMES[1:]:
                expected = grpc_answer(theirs, method, name, TEAM)
                assert grpc_answer(ours, method, name, TEAM) == expected, (method, name)
            team, admin = (grpc_answer(ours, method, "hidden-score", key) for key in (TEAM, ADMIN))
            assert (team == admin) == method.startswith("Server"), method


def test_metrics_hold_only_the_keys_own_models_and_requests(shared):
    for key, model in [(TEAM, "topics"), (ADMIN, "topics"), (ADMIN, "topics-hidden")]:
        body = {"model": model, "inputs": "the key"}
        assert shared.post("/v1/classify", json=body, headers=bearer(key)).is_success
    text = shared.get("/metrics", headers=bearer(TEAM)).text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert "hidden" not in text
    assert {"topics"} <= {sample.labels["model"] for sample in samples} <= {"", *OWN}
    assert {sample.labels["key"] for sample in samples if "key" in sample.labels} == {"team"}
    assert "berth_request_seconds_bucket" in {sample.name for sample in samples}
    for whole in (
        shared.get("/metrics", headers=bearer(ADMIN)),
        shared.get(shared.metrics_url + "/metrics"),
    ):
        assert 'key="hidden-admin",model="topics-hidden"' in whole.text


def test_patterns_that_match_nothing_give_404_and_an_empty_list(shared):
    headers = bearer(NOBODY)
    assert shared.get("/v1/models", headers=headers).json()["data"] == []
    refused = shared.post("/v1/classify", json={"inputs": "a"}, headers=headers)
    assert (refused.status_code, refused.json()["error"][-13:]) == (404, "Models: none.")
    assert shared.get("/health/ready", headers=headers).status_code == 200


def test_readiness_is_the_servers_and_patterns_and_models_may_change(shared_repo, tmp_path):
    root = shutil.copytree(shared_repo, tmp_path / "repo")
    (file := tmp_path / "keys").write_text(KEYS)
    models = [f"--model={name}" for name in ("topics", "vectors", "hidden-broken")]
    with running_server(
        "--repo", root, f"--api-key-file={file}", *models, "--poll-interval=0.1"
    ) as server:

        def cause(key, path="/health/ready"):
            reply = server.get(path, headers=bearer(key))
            assert reply.status_code == 503
            return reply.text

        def listed():
            return [model["id"] for model in server.get("/v1/models").json()["data"]]

        server.headers.update(bearer(TEAM))
        assert "hidden-broken" in cause(ADMIN)
        for path in ("/health/ready", "/v2/health/ready"):
            assert "hidden" not in cause(TEAM, path)
        assert server.post("/v1/fill-mask", json={"inputs": "[MASK]"}).status_code == 404

        shutil.rmtree(root / "vectors")
        wait_until(lambda: listed() == ["topics"])
        assert re.findall(r"not loaded: (.*?)\.", cause(TEAM)) == ["vectors"]

        file.write_text(f"team {TEAM} vec*")
        wait_until(lambda: listed() == [])
        assert (
            server.post("/v1/classify", json={"model": "topics", "inputs": "a"}).status_code == 404
        )


def test_a_label_that_looks_like_a_model_or_a_comment_shows_no_series(tiny_repo):
    with open_engine(tiny_repo, "topics") as engine:
        for label in ('x",model="mine', "x\n# y", "x,model=", "\u2028te_"):
            engine.metrics._predictions("hidden", "1", label).inc()
        engine.metrics._predictions("mine", "1", 'a "b" \\').inc()
        text = RestrictedEngine(engine, "team", ["mine"]).scrape().decode()
    assert "hidden" not in text
    assert 'berth_predictions_total{label="a \\"b\\" \\\\",model="mine",version="1"} 1.0\n' in text


def test_a_request_has_no_models_until_its_key_is_checked(tiny_repo):
    with (
        open_engine(tiny_repo, "topics") as engine,
        closing(Gateway(engine, GatewaySettings(api_key=TEAM))) as gateway,
    ):
        assert (len(engine.catalog.entries), gateway.keyless_engine.catalog.entries) == (1, [])
        engine.draining = True
        assert gateway.keyless_engine.draining
