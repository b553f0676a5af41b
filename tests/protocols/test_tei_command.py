"""`berth tei`. Flags and rules are from TEI's source, and numbers from transformers."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import torch
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx
from transformers import AutoModel, AutoTokenizer

from tests.support.checkpoints import make_checkpoint
from tests.support.oracle import Oracle
from tests.support.serving import BERTH, Server, run_berth, running_server

SHORT = ["The key is under the mat.", "The sky is blue."]
LONG = "the key " * 100 + "a cat sat " * 100
PROMPT = "where is "
# A machine's own HOSTNAME or PORT must not move a test's server off loopback.
LOCAL = {"HOSTNAME": "127.0.0.1", "PORT": "0"}
FREE_PORTS = {"BERTH_HTTP_PORT": "0", "BERTH_GRPC_PORT": "0"}


@contextmanager
def running_tei(*arguments, **variables):
    with tempfile.NamedTemporaryFile() as log:
        command, env = [*BERTH, "tei", *map(str, arguments)], os.environ | LOCAL | variables
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            with Server(process, Path(log.name)) as server:
                yield server
        finally:
            process.terminate()
            process.wait()


def near(expected):
    return approx(np.array(expected), abs=1e-4)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def states(folder, text, max_length=None):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    given = tokenizer(text, truncation=True, max_length=max_length or 999, return_tensors="pt")
    with torch.inference_mode():
        return AutoModel.from_pretrained(folder)(**given).last_hidden_state[0].numpy()


def post(server, path, **body):
    return server.post(path, json=body).raise_for_status().json()


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


@pytest.fixture(scope="module")
def embedder(checkpoints):
    return checkpoints["vectors"]


@pytest.fixture(scope="module")
def tei(embedder):
    """Configured by variables alone, as a Kubernetes manifest usually is."""
    variables = {
        "MODEL_ID": str(embedder),
        "API_KEY": "secret",
        "SERVED_MODEL_NAME": "ours",
        "DEFAULT_PROMPT_NAME": "query",
        "MAX_CLIENT_BATCH_SIZE": "3",
        "MAX_CONCURRENT_REQUESTS": "3",
        "PAYLOAD_LIMIT": "5000",
        "PROMETHEUS_PORT": "0",
        "JSON_OUTPUT": "true",
        "DTYPE": "float16",
        "TOKENIZATION_WORKERS": "4",
    }
    with running_tei(**variables) as server:
        server.headers["authorization"] = "Bearer secret"
        yield server


def test_vectors_get_the_default_prompt_and_are_cut(tei, embedder):
    pooled = np.array([states(embedder, PROMPT + text, 126).mean(0) for text in (*SHORT, LONG)])
    assert post(tei, "/embed", inputs=[*SHORT, LONG]) == near(unit(pooled))
    # TEI skips the folder's Normalize module.
    assert post(tei, "/embed", inputs=SHORT, normalize=False) == near(pooled[:2])
    assert post(tei, "/invocations", inputs=SHORT[0]) == near(unit(pooled[:1]))
    instances = [{"inputs": text} for text in SHORT]
    assert post(tei, "/vertex", instances=instances)["predictions"] == near(unit(pooled[:2, None]))
    assert tei.post("/embed", json={"inputs": LONG, "truncate": False}).status_code == 422


def test_openais_route_takes_any_name_and_cuts(tei, embedder):
    client = OpenAI(base_url=f"{tei.base_url}/v1", api_key="secret")
    reply = client.embeddings.create(model="text-embeddings-inference", input=LONG, dimensions=8)
    assert reply.data[0].embedding == near(unit(states(embedder, PROMPT + LONG, 126).mean(0)[:8]))
    assert (reply.model, reply.usage.total_tokens) == ("ours", 126)


def test_embed_all_gives_each_tokens_state(tei, embedder):
    got = post(tei, "/embed_all", inputs=[*SHORT, LONG])
    for vectors, text in zip(got, [*SHORT, LONG], strict=True):
        assert vectors == near(states(embedder, PROMPT + text, 126))
    ids = AutoTokenizer.from_pretrained(embedder).encode(SHORT[0])
    assert post(tei, "/embed_all", inputs=ids)[0] == near(got[0])
    assert len(post(tei, "/tokenize", inputs=SHORT[0])[0]) == len(got[0])
    for wrong in ({"truncate": False}, {"prompt_name": "absent"}, {"overflow": "window"}):
        assert tei.post("/embed_all", json={"inputs": LONG, **wrong}).status_code == 422
    assert [model["id"] for model in tei.get("/v1/models").json()["data"]] == ["vectors"]


def test_only_health_and_teis_metrics_need_no_key(tei):
    with httpx.Client(base_url=tei.base_url, trust_env=False) as anyone:
        for path in ("/", "/health", "/ping"):
            assert (anyone.get(path).status_code, anyone.get(path).content) == (200, b"")
        shown = anyone.get("/metrics").text
        assert "te_queue_size 0" in shown
        assert "berth_" not in shown
        assert "berth_release" in tei.get("/metrics").text
        assert "te_queue_size" in anyone.get(f"{tei.metrics_url}/metrics").text
        assert anyone.get("/info").status_code == 401
        paths = tei.get("/openapi.json").json()["paths"]
        for path in (path for path in paths if "post" in paths[path]):
            reply = anyone.post(path.format(name="vectors", version=1), json={"inputs": "a"})
            assert reply.status_code == 401, path


def test_it_opens_only_its_own_ports_and_logs_in_json(tei):
    sockets = psutil.Process(tei.process.pid).net_connections()
    ports = {own.laddr.port for own in sockets if own.status == psutil.CONN_LISTEN}
    assert ports == {tei.base_url.port, httpx.URL(tei.metrics_url).port}
    messages = [json.loads(line)["message"] for line in tei.log.splitlines()]
    assert "--dtype float16 has no effect on a CPU: Berth runs float32." in messages
    assert "secret" not in tei.log


def test_info_gives_the_flags(tei, embedder):
    wanted = {
        "model_id": str(embedder),
        "served_model_name": "ours",
        "model_dtype": "float32",
        "model_type": {"embedding": {"pooling": "mean"}},
        "max_input_length": 126,
        "max_client_batch_size": 3,
        "max_concurrent_requests": 3,
        "auto_truncate": True,
    }
    assert tei.get("/info").json().items() >= wanted.items()


def test_limits_are_teis(tei):
    for path, field in (("/embed", "inputs"), ("/v1/embeddings", "input"), ("/tokenize", "inputs")):
        reply = tei.post(path, json={field: ["a"] * 4})
        assert reply.status_code == 422
        assert "batch size 4 > maximum allowed batch size 3" in reply.text
    sentences = {"source_sentence": "a", "sentences": ["b"] * 3}
    assert len(post(tei, "/similarity", inputs=sentences)) == 3
    assert tei.post("/embed", json={"inputs": "a" * 5000}).status_code == 413


def test_inputs_past_max_concurrent_requests_are_refused(tei):
    def status(_):
        return tei.post("/embed", json={"inputs": [LONG] * 2}).status_code

    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(status, range(200))) == {200, 429}
    assert len(post(tei, "/embed", inputs=["a"] * 3)) == 3


def test_metrics_count_as_teis_do(tei, embedder):
    before = samples(tei.get("/metrics").text)
    post(tei, "/embed", inputs=SHORT)
    post(tei, "/embed", inputs=LONG)
    tei.post("/embed", json={"inputs": ["a"] * 4})
    tei.post("/rerank", json={"query": "a", "texts": ["b"]})
    text = tei.get("/metrics").text
    assert '\nte_request_success{method="batch"} ' in text  # With no `_total`.
    assert "# TYPE te_request_success counter\n" in text
    added = {key: value - before.get(key, 0) for key, value in samples(text).items()}
    tokens = 126 + sum(len(states(embedder, PROMPT + text)) for text in SHORT)
    wanted = {
        ("te_request_success_total", "batch"): 1,  # The parser adds it.
        ("te_request_success_total", "single"): 1,
        ("te_request_failure_total", "batch_size"): 1,
        ("te_request_failure_total", "model_type"): 1,
        ("te_embed_success_total",): 3,
        ("te_request_duration_count",): 2,
        ("te_embed_queue_duration_bucket", "+Inf"): 3,
        ("te_request_input_length_bucket", "64"): 2,
        ("te_request_input_length_sum",): tokens,
        ("te_batch_next_size_sum",): 3,
        ("te_batch_next_tokens_sum",): tokens,
    }
    assert {key: added[key] for key in wanted} == wanted


def allowed_origin(server, origin):
    asking = {
        "origin": origin,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,content-type",
    }
    reply = httpx.options(f"{server.base_url}/embed", headers=asking, trust_env=False)
    return reply.headers.get("access-control-allow-origin")


def test_cors_is_open_as_in_tei_and_closed_under_serve(tei, server, tiny_repo):
    assert allowed_origin(tei, "https://a.example") == "*"
    assert allowed_origin(server, "https://a.example") is None
    flags = "--model=vectors", "--api-key=secret", "--cors-allow-origin=https://a.example"
    with running_server("--repo", tiny_repo, *flags, env={"API_KEY": "other"}) as listed:
        assert allowed_origin(listed, "https://a.example") == "https://a.example"
        assert allowed_origin(listed, "https://b.example") is None
        refused = listed.post("/embed", headers={"origin": "https://a.example"})
        assert refused.status_code == 401
        assert refused.headers["access-control-allow-origin"] == "https://a.example"
        assert listed.get("/ping").status_code == 200
        assert "API_KEY is set, and only berth tei reads it." in listed.log


@pytest.fixture
def hub_cache(tmp_path):
    """What TEI leaves of a model with no pooling files: its config, tokenizer.json and weights."""
    folder = make_checkpoint(tmp_path / "bare", task="fill_mask")
    home, commit = tmp_path / "data/models--acme--bare", "1" * 40
    (snapshot := home / "snapshots" / commit).mkdir(parents=True)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(commit)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        shutil.copy(folder / name, snapshot)
    return tmp_path / "data"


def test_it_starts_offline_from_teis_cache_and_then_from_its_export(hub_cache, tmp_path):
    flags = "--model-id=acme/bare", f"--huggingface-hub-cache={hub_cache}", "--auto-truncate"
    wanted = near(unit(states(tmp_path / "bare", LONG, 128)[:1]))  # cls, over all the positions.
    with running_tei(*flags, HF_HUB_OFFLINE="1") as server:
        assert post(server, "/embed", inputs=LONG) == wanted
        assert "writing the bert graph" in server.log
    with running_tei(*flags, "-p", 0, HF_HUB_OFFLINE="1", BERTH_WORKERS="2") as server:
        assert post(server, "/embed", inputs=LONG) == wanted
        assert "writing the bert graph" not in server.log
        assert server.metric('te_request_success{method="single"}') == 1
        assert len(post(server, "/embed_all", inputs=LONG)[0]) == 128
        assert "No files matched" not in server.log


def test_a_reranker_refuses_long_inputs_without_auto_truncate(checkpoints):
    with running_tei("--model-id", checkpoints["score"], "--auto-truncate", "false") as server:
        [rank] = post(server, "/rerank", query=SHORT[0], texts=SHORT[1:], raw_scores=True)
        logits = Oracle(checkpoints["score"], "regression").run(*SHORT)[1].logits
        assert rank["score"] == approx(logits.item(), abs=1e-4)
        long = {"query": "a", "texts": [LONG]}
        for more in ({}, {"truncation_direction": "Left"}):
            assert server.post("/rerank", json=long | more).status_code == 422
        assert len(post(server, "/", **long, truncate=True)) == 1
        assert server.post("/embed_all", json={"inputs": "a"}).status_code == 424
        assert server.metric("te_predict_success ") == 2


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["tei", "--model-id=./x"], {"API_KEY": ""}, "--api-key is empty"),
        (["tei", "--model-id=./x", "--api-key= "], {}, "--api-key is empty"),
        (["tei", "--model-id=./x"], {"BERTH_API_KEY": ""}, "--api-key is empty"),
        (["tei", "--model-id=./x", "--api-key=a"], {"BERTH_API_KEY": "b"}, "differs from"),
        (["tei", "--model-id=./x"], {}, "there is no folder ./x"),
        (["tei", "--model-id=./x", "--dense-path=../y"], {}, "--dense-path must be"),
        (["tei", "--model-id=./x", "--default-prompt=a"], {"DEFAULT_PROMPT_NAME": "b"}, "not both"),
        (["tei", "--model-id=./x", "--cors-allow-origin=a.example/"], {}, "--cors-allow-origin"),
        (["tei", "--model-id=./x"], {"BERTH_WORKERS": "many"}, "BERTH_WORKERS"),
        (["serve", "--model-id", "a/b", "--port", "80"], {}, "Use berth tei"),
        (["serve"], {"MODEL_ID": "a/b"}, "run: berth tei"),
        (["serve"], {"MODEL_ID": "a/b", "API_KEY": "a"}, "would answer without a key"),
        (["serve"], {"BERTH_HOST": "0.0.0.0", "API_KEY": "a"}, "would answer without a key"),
        (["serve"], {"BERTH_HOST": "0.0.0.0", "API_KEY": ""}, "would answer without a key"),
    ],
)
def test_it_does_not_start(arguments, variables, message, tmp_path):
    outcome = run_berth(*arguments, env=LOCAL | FREE_PORTS | variables, cwd=tmp_path)
    assert outcome.returncode
    assert message in outcome.stderr
    assert "Traceback" not in outcome.stderr


def test_a_taken_port_is_named_by_teis_flag():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = run_berth("tei", "--model-id=./x", "-p", taken.getsockname()[1], env=LOCAL)
    assert outcome.stderr.endswith("Change --hostname or --port.\n")
