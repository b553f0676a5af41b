"""routes.md, from the server's endpoints and the types that validate their requests."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter

from berth.protocols.http import Endpoint
from berth.protocols.oip.grpc_service import INFERENCE, InferenceService
from berth.server.app import api_endpoints
from berth.server.settings import GatewaySettings
from docs.generate.markdown import codes, link, prose, table

Schema = dict[str, Any]

_INTRODUCTION = """\
# Routes

This page lists every route and its fields. [Tasks](tasks.md) explains Berth's own routes and their
errors, and [Clients](clients.md) explains those of other services. A running server shows the same
reference at `/docs`, and its OpenAPI schema at `/openapi.json`."""
_ENVELOPE = """\
A reply has `model`, `version`, `usage` and `results`, with one result for each input. An option
that a request leaves out takes the default stored with the version, or else the default below."""
_TASKS = "Tasks"
_BY_NAME = "/models/{name:path}"


def page() -> Iterator[str]:
    by_tag: dict[str, list[Endpoint]] = defaultdict(list)
    for endpoint in api_endpoints(GatewaySettings()):
        by_tag[endpoint.tag].append(endpoint)
    yield _INTRODUCTION
    yield " · ".join(map(link, [*by_tag, "gRPC"]))
    for tag, endpoints in by_tag.items():
        yield f"## {tag}"
        yield from _task_sections(endpoints) if tag == _TASKS else _route_list(endpoints)
    yield "## gRPC"
    methods = codes(name for name in vars(InferenceService) if name[0].isupper())
    yield f"The gRPC port serves `{INFERENCE}`, with the methods {methods}."


def _route_list(endpoints: list[Endpoint]) -> Iterator[str]:
    """A row for each route. A route that is also served under a model's name has one row."""
    paths = {endpoint.path for endpoint in endpoints}
    twins = {path for path in paths if _BY_NAME + path in paths}
    rows = []
    for endpoint in endpoints:
        if endpoint.path.startswith(_BY_NAME) and endpoint.path.removeprefix(_BY_NAME) in twins:
            continue
        fields = _schema(endpoint.request_type).get("properties", ())
        route = _title(endpoint) + (" †" if endpoint.path in twins else "")
        is_public = "not needed" if endpoint.purpose.is_public else ""
        rows.append((route, prose(endpoint.summary), codes(fields), is_public))
    yield table(("Route", "Does", "Fields of the body", "API key"), rows)
    if twins:
        yield "† Also served under `/models/{name}`. There, a server with API keys asks for one."


def _task_sections(endpoints: list[Endpoint]) -> Iterator[str]:
    yield table(("Route", "Does"), ((link(_title(e)), prose(e.summary)) for e in endpoints))
    yield _ENVELOPE
    first_seen: dict[tuple[str, ...], str] = {}
    for endpoint in endpoints:
        title, request = _title(endpoint), _schema(endpoint.request_type)
        yield f"### {title}"
        for example in request.get("examples", ())[:1]:
            yield f"```json\n{json.dumps(example, ensure_ascii=False)}\n```"
        rows, repeated = [], defaultdict(list)
        for name, field in request["properties"].items():
            default = "required" if name in request.get("required", ()) else _default(field)
            row = (f"`{name}`", _type(field, request), default, _meaning(field))
            if first_seen.setdefault(row, title) == title or name == "inputs":
                rows.append(row)
            else:
                repeated[first_seen[row]].append(name)
        yield table(("Field", "Type", "Default", "Meaning"), rows)
        if repeated:
            parts = (f"{codes(names)} as on {link(route)}" for route, names in repeated.items())
            yield f"It also takes {'; '.join(parts)}."
        reply = _schema(endpoint.reply_type)
        result = _resolve(reply["properties"]["results"]["items"], reply)["properties"]
        yield table(
            ("Result", "Type", "Meaning"),
            ((f"`{name}`", _type(field, reply), _meaning(field)) for name, field in result.items()),
        )


def _title(endpoint: Endpoint) -> str:
    return f"`{endpoint.method} {endpoint.path.replace(':path', '')}`"


def _schema(kind: Any) -> Schema:
    return TypeAdapter(kind).json_schema() if kind else {}


def _resolve(field: Schema, root: Schema) -> Schema:
    return root["$defs"][field["$ref"].split("/")[-1]] if "$ref" in field else field


def _type(field: Schema, root: Schema) -> str:
    field = _resolve(field, root)
    if "anyOf" in field:
        kinds = [_type(part, root) for part in field["anyOf"] if part.get("type") != "null"]
        one = " or ".join(kinds[:-1])
        if kinds[-1] == f"list of {one}":
            return f"{one}, or a list of them"
        return (", or " if kinds[0].startswith("list") else " or ").join(kinds)
    if "enum" in field:
        return codes(field["enum"])
    if "properties" in field:
        return f"`{{{', '.join(field['properties'])}}}`"
    if "items" in field:
        return f"list of {_type(field['items'], root)}"
    return str(field.get("type", "any"))


def _default(field: Schema) -> str:
    value = field.get("default")
    return "" if value is None else f"`{json.dumps(value)}`"


def _meaning(field: Schema) -> str:
    return prose(field.get("description", ""))
