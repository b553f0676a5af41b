"""LangChain, LlamaIndex, Haystack and LiteLLM against a server: `make check-clients`."""

import json
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from tests.frameworks import clients
from tests.frameworks.clients import QUERY, TEXTS
from tests.support.oracle import Oracle
from tests.support.serving import export_to, running_server

ENVIRONMENT = Path(__file__).parents[2] / ".venv-frameworks"
KEY = "secret"

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(not ENVIRONMENT.exists(), reason="run make check-clients"),
]


def offline(home, url):
    """All of a client's environment. Each of these would contact some host by itself."""
    [packages] = ENVIRONMENT.glob("lib/*/site-packages")
    bundled = packages / "llama_index/core/_static"
    return {
        "HOME": str(home),
        "DO_NOT_TRACK": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "HAYSTACK_TELEMETRY_ENABLED": "false",
        "LANGSMITH_TRACING": "false",
        "LITELLM_MODE": "PRODUCTION",  # Or it reads a .env file.
        "LITELLM_LOCAL_MODEL_COST_MAP": "true",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
        "LITELLM_LOCAL_AUTOROUTER_PRESETS": "true",
        "LITELLM_LOCAL_BLOG_POSTS": "true",
        "LITELLM_LOCAL_POLICY_TEMPLATES": "true",
        "TIKTOKEN_CACHE_DIR": str(bundled / "tiktoken_cache"),
        "NLTK_DATA": str(bundled / "nltk_cache"),
        # HF_HUB_OFFLINE would also stop InferenceClient from reaching the server.
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "HF_ENDPOINT": url,
    }


@pytest.fixture(scope="module")
def run(tiny_repo, checkpoints, tmp_path_factory):
    home = tmp_path_factory.mktemp("frameworks")
    for name in ("vectors", "score"):
        shutil.copytree(tiny_repo / name, home / "repo" / name)
    # Not live, so that only one model embeds at the root.
    export_to(home / "repo", checkpoints["terms"], stage=True)
    with running_server("--repo", home / "repo", f"--api-key={KEY}") as server:
        url = f"http://{server.http_address}"

        @cache
        def finished(framework):
            command = [ENVIRONMENT / "bin/python", "-P", clients.__file__, framework, url, KEY]
            return subprocess.run(
                command, env=offline(home, url), cwd=home, capture_output=True, timeout=600
            )

        def run(framework):
            done = finished(framework)
            assert done.returncode == 0, done.stderr.decode()
            report = json.loads(done.stdout.splitlines()[-1])
            assert not report["strays"]
            return report["outcomes"]

        yield run


def answer(outcome):
    assert "answer" in outcome, outcome["error"]
    return outcome["answer"]


@pytest.fixture(scope="module")
def vectors(checkpoints):
    return Oracle(checkpoints["vectors"], "embedding").embeddings(TEXTS)


@pytest.mark.parametrize(
    ("framework", "client"),
    [
        ("langchain", "OpenAIEmbeddings"),
        ("llama_index", "TextEmbeddingsInference"),
        ("llama_index", "TextEmbeddingsInference, by name"),
        ("llama_index", "OpenAILikeEmbedding"),
        ("haystack", "HuggingFaceAPIDocumentEmbedder"),
        ("haystack", "HuggingFaceAPIDocumentEmbedder, TEI's route"),
        ("haystack", "HuggingFaceAPIDocumentEmbedder, at the root"),
        ("haystack", "HuggingFaceAPITextEmbedder"),
        ("haystack", "HuggingFaceAPITextEmbedder, at the root"),
        ("litellm", "embedding, openai"),
    ],
)
def test_embedding(run, vectors, framework, client):
    assert answer(run(framework)[client]) == approx(vectors, abs=1e-4)


def test_sparse_embedding(run, checkpoints):
    expected = Oracle(checkpoints["terms"], "sparse_embedding").term_weights(TEXTS)
    found = answer(run("haystack")["HuggingFaceTEISparseDocumentEmbedder"])
    weights = np.zeros_like(expected)
    for row, terms in zip(weights, found, strict=True):
        row[terms["indices"]] = terms["values"]
    assert weights == approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("framework", "client"),
    [
        ("langchain", "CohereRerank"),
        ("llama_index", "TextEmbeddingInference"),
        ("llama_index", "TextEmbeddingInference, by name"),
        ("llama_index", "JinaRerank"),
        ("haystack", "HuggingFaceTEIRanker"),
        ("litellm", "rerank, cohere"),
        ("litellm", "rerank, jina_ai"),
        ("litellm", "rerank, hosted_vllm"),
    ],
)
def test_reranking(run, checkpoints, framework, client):
    oracle = Oracle(checkpoints["score"], "regression")
    scores = {text: oracle.logits(QUERY, text, 128).sigmoid().item() for text in TEXTS}
    best = sorted(scores, key=scores.get, reverse=True)[:3]
    assert answer(run(framework)[client]) == [[t, approx(scores[t], abs=1e-4)] for t in best]


@pytest.mark.parametrize(
    ("framework", "client", "cause"),
    [
        ("langchain", "OpenAIEmbeddings, by default", "check_embedding_ctx_length=False"),
        ("langchain", "OpenAIEmbeddings, by default, many", "check_embedding_ctx_length=False"),
        ("langchain", "HuggingFaceEndpointEmbeddings", "not a URL"),
        ("llama_index", "JinaRerank, wrong model", "RuntimeError: there is no model 'absent'"),
        ("litellm", "rerank, hosted_vllm, at the root", "Add /v1 to the server's URL"),
    ],
)
def test_an_error_names_what_to_change(run, framework, client, cause):
    assert cause in run(framework)[client]["error"]
