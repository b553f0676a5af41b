"""The schema tells the truth about other services' routes, and the inference protocol's."""

import re

import pytest

from berth.server.app import api_endpoints
from berth.server.settings import GatewaySettings
from tests.protocols.test_openapi import fits, schema  # noqa: F401

MODELS = {"rerank": "score", "predict": "topics", "embed_sparse": "terms"}
# No field of any request takes this.
MISSHAPEN = [[[None]]]


def test_every_route_is_listed(schema):  # noqa: F811
    served = [
        (endpoint.method.lower(), endpoint.path.replace(":path", ""))
        for endpoint in api_endpoints(GatewaySettings())
    ]
    listed = [(method, path) for path, methods in schema["paths"].items() for method in methods]
    assert sorted(listed) == sorted(served)


def operations(document):
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            if "default" in operation["responses"]:
                yield method, path, operation


def request_type_of(document, operation):
    body = operation["requestBody"]["content"]["application/json"]["schema"]
    name = body.get("anyOf", [body])[0]["$ref"].rpartition("/")[2]
    return document["components"]["schemas"][name]


def example_for(document, operation):
    if "requestBody" not in operation:
        return {}
    return request_type_of(document, operation).get("examples", [{}])[0]


def test_every_field_in_the_schema_is_validated_before_a_model_is_chosen(server, schema):  # noqa: F811
    checked = set()
    for _, path, operation in operations(schema):
        # On TEI's `POST /`, the model decides which request type applies.
        if "requestBody" not in operation or path.endswith(("/", "/invocations")):
            continue
        for field in request_type_of(schema, operation)["properties"]:
            body = {"model": "absent"} | example_for(schema, operation) | {field: MISSHAPEN}
            assert not fits(schema, operation["requestBody"], body), (path, field)
            reply = server.post(path.format(name="absent", version=1), json=body)
            assert reply.status_code == 422, (path, field)
            assert re.search(rf'": "{field}[:\[]', reply.text), (path, reply.text)
            checked.add(operation["tags"][0])
    assert checked == {"TEI", "OpenAI", "Cohere", "Hugging Face", "Open Inference Protocol"}


@pytest.mark.parametrize("exists", [True, False])
def test_examples_work_and_replies_fit(server, schema, exists):  # noqa: F811
    statuses = {}
    for method, path, operation in operations(schema):
        name = MODELS.get(path.rpartition("/")[2], "vectors") if exists else "vectors@7"
        body = example_for(schema, operation)
        if method == "post" and "{name}" not in path:
            body = body | {"model": name}
        reply = server.request(method, path.format(name=name, version=1), json=body)
        statuses[path] = reply.status_code
        responses = operation["responses"]
        part = responses.get(str(reply.status_code), responses["default"])
        assert fits(schema, part, reply.json()) if "content" in part else not reply.content, path
    if exists:
        failed = {path: status for path, status in statuses.items() if status != 200}
        # Several models fit /info, which has no body to name one in.
        assert failed == {"/embed_all": 424, "/models/{name}/embed_all": 424, "/info": 422}
    else:
        assert statuses["/embeddings"] == statuses["/v1/embeddings"] == 404
