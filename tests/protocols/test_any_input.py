"""No input gives a 500."""

import json

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from berth.tasks import routed_tasks
from tests.support.serving import running_server

ONE_FOR_EACH_ROUTE = ["nli", "score", "answers", "masks", "entities", "vectors", "terms", "colbert"]


@pytest.fixture(scope="module")
def server(tiny_repo):
    """A request that names no model finds one here."""
    flags = [f"--model={name}" for name in ONE_FOR_EACH_ROUTE]
    with running_server("--repo", tiny_repo, *flags) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def openapi(server):
    return schemathesis.openapi.from_url(str(server.base_url.join("/openapi.json")))


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("task", routed_tasks(), ids=lambda task: task.route)
@settings(max_examples=20)
@given(st.data())
def test_what_the_schema_allows_and_forbids(openapi, task, mode, data):
    case = data.draw(openapi[f"/v1/{task.route}"]["POST"].as_strategy(generation_mode=mode))
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        del case.body["model"]  # A made-up name would end every case at its 404.
    case.call_and_validate(
        checks=[
            not_a_server_error,
            checks.status_code_conformance,
            checks.response_schema_conformance,
        ]
    )


TEXTS = st.sampled_from(["", "a [MASK]", "tide \ud83d", "{}", "sigmoid", "none", "base64"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 2, 10**30]) | st.floats() | TEXTS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(TEXTS, values, max_size=2),
    max_leaves=4,
)
QUESTION = {"question": "a", "context": "b"}
SCORING = "inputs top_k function_to_apply"
# Routes outside the schema: a good request, and the fields to spoil in it.
FOREIGN = [
    ("/models/nli", {"inputs": "a"}, f"{SCORING} parameters"),
    ("/models/score", {"inputs": "a"}, SCORING),
    (
        "/models/nli",
        {"inputs": "a", "candidate_labels": "b"},
        "candidate_labels multi_label hypothesis_template",
    ),
    (
        "/models/answers",
        {"inputs": QUESTION},
        "inputs top_k doc_stride max_answer_len max_question_len",
    ),
    ("/models/masks", {"inputs": "[MASK]"}, "inputs top_k targets"),
    ("/models/entities", {"inputs": "a"}, "inputs aggregation_strategy stride ignore_labels"),
    ("/models/vectors", {"inputs": "a"}, "inputs truncate normalize dimensions prompt_name"),
    ("/v1/embeddings", {"input": "a"}, "input model encoding_format dimensions prompt"),
    (
        "/v2/rerank",
        {"query": "a", "documents": ["b"]},
        "query documents top_n rank_fields max_tokens_per_doc",
    ),
    ("/v1/rerank", {"query": "a", "documents": [{"text": "b", "c": "\ud83d"}]}, "return_documents"),
    ("/v2/models/nli/infer", {"inputs": []}, "inputs id parameters outputs"),
]


@pytest.mark.parametrize(("path", "body", "fields"), FOREIGN, ids=[path for path, *_ in FOREIGN])
@settings(max_examples=40)
@given(st.data())
def test_any_value_in_another_services_field(server, path, body, fields, data):
    changes = data.draw(st.dictionaries(st.sampled_from(fields.split()), VALUES, max_size=2))
    assert server.post(path, content=json.dumps(body | changes)).status_code < 500
