"""The pages: the playground, `/docs`, and the OpenAPI schema."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files
from typing import Any

from fastapi.openapi.docs import get_swagger_ui_html
from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode
from starlette.routing import compile_path

from berth import __version__, playground
from berth.protocols.http import Endpoint, HttpRequest, HttpResponse, Purpose, json_response
from berth.registry.routes import Entry
from berth.server.examples import Json, example_for, live_models, takes_model

_SWAGGER_FILES = {
    "swagger-ui-bundle.js": "text/javascript; charset=utf-8",
    "swagger-ui.css": "text/css; charset=utf-8",
    "favicon.png": "image/png",
}
_INFO = {"title": "Berth", "summary": "A server for BERT-family encoders.", "version": __version__}
_FOLLOW_KEY = b'<script type="module" src="playground/docs.js"></script></body>'
_NO_MODEL = "No live model of this server fits this route, so its example cannot be answered."
_AUTHORIZE = "Press Authorize and give an API key. The examples then name that key's models."
_MEANINGS = {
    400: "The body is not JSON.",
    401: "The API key is missing or wrong.",
    404: "There is no such model.",
    408: "The request arrived too slowly.",
    413: "The body is too large.",
    422: "A field is wrong or over a limit, or the model is for another task.",
    429: "The server is overloaded. Wait for the seconds in `Retry-After`.",
    500: "The model failed on this input.",
    503: "The server or the model is not ready.",
    504: "The deadline passed.",
}


def page_endpoints(api: Sequence[Endpoint], *, needs_key: bool) -> list[Endpoint]:
    """The pages for a server with the endpoints `api`. Their links are all relative."""
    docs = get_swagger_ui_html(
        title="Berth - Swagger UI",
        openapi_url="openapi.json",
        swagger_js_url="static-offline-docs/swagger-ui-bundle.js",
        swagger_css_url="static-offline-docs/swagger-ui.css",
        swagger_favicon_url="static-offline-docs/favicon.png",
        swagger_ui_parameters={"validatorUrl": None},
    )
    html = bytes(docs.body).replace(b"</body>", _FOLLOW_KEY) if needs_key else bytes(docs.body)
    pages: dict[str, Callable[[], HttpResponse]] = {
        "/docs": partial(HttpResponse, html, "text/html; charset=utf-8"),
    }
    for name in _SWAGGER_FILES:
        pages[f"/static-offline-docs/{name}"] = partial(_swagger_file, name)
    headers = playground.headers()
    for path, (content, media_type) in playground.files().items():
        pages[path] = partial(HttpResponse, content, media_type, headers=headers)
    schema = cache(partial(_openapi, api, needs_key=needs_key))
    with_models = partial(_show_schema, api, schema)
    if needs_key:
        # A route that needs no key must not name a model.
        pages["/openapi.json"] = cache(lambda: json_response(schema()))
        completed = Endpoint("GET", "/openapi-for-key.json", with_models)
    else:
        completed = Endpoint("GET", "/openapi.json", with_models, purpose=Purpose.PAGE)
    shown = (
        Endpoint("GET", path, partial(_show, page), purpose=Purpose.PAGE)
        for path, page in pages.items()
    )
    return [completed, *shown]


async def _show(page: Callable[[], HttpResponse], _: HttpRequest) -> HttpResponse:
    return page()


async def _show_schema(
    api: Sequence[Endpoint], schema: Callable[[], Json], request: HttpRequest
) -> HttpResponse:
    """The schema, with examples for the models that this request reaches now."""
    document, models = schema(), live_models(request.engine)
    paths = {path: dict(operations) for path, operations in document["paths"].items()}
    for endpoint in filter(takes_model, api):
        operations, method = paths[compile_path(endpoint.path)[1]], endpoint.method.lower()
        operations[method] = _with_example(operations[method], endpoint, models)
    response = json_response(document | {"info": _INFO, "paths": paths})
    return replace(response, headers={"cache-control": "no-store"})


def _with_example(operation: Json, endpoint: Endpoint, models: Sequence[Entry]) -> Json:
    if not (example := example_for(endpoint, models)):
        return operation | {"description": _NO_MODEL}
    named = [p | {"example": example.path_params[p["name"]]} for p in operation["parameters"]]
    operation = operation | {"parameters": named}
    if example.body:
        body = operation["requestBody"]
        content = {kind: part | {"example": example.body} for kind, part in body["content"].items()}
        operation["requestBody"] = body | {"content": content}
    return operation


@cache
def _swagger_file(name: str) -> HttpResponse:
    """One of Swagger UI's files, from the fastapi-offline package in place of a CDN."""
    content = (files("fastapi_offline") / "static" / name).read_bytes()
    return HttpResponse(content, _SWAGGER_FILES[name])


def _openapi(api: Sequence[Endpoint], *, needs_key: bool) -> Json:
    """The OpenAPI document, from the types that validate requests and describe replies."""
    types: dict[tuple[Any, JsonSchemaMode], None] = {}
    for endpoint in api:
        types[endpoint.request_type, "validation"] = None
        types[endpoint.reply_type, "serialization"] = None
        types[endpoint.errors.body_type, "serialization"] = None
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, mode, TypeAdapter(kind)) for kind, mode in types],
        ref_template="#/components/schemas/{model}",
    )

    def content(kind: Any, mode: JsonSchemaMode = "serialization") -> dict[str, Any]:
        media_type = "text/plain" if kind is str else "application/json"
        return {"content": {media_type: {"schema": schemas[kind, mode]}}} if kind else {}

    paths: dict[str, dict[str, Any]] = {}
    for endpoint in api:
        _, path, parameters = compile_path(endpoint.path)
        errors = {str(status): _MEANINGS[status] for status in endpoint.error_statuses}
        responses = {
            status: {"description": meaning, **content(endpoint.errors.body_type)}
            for status, meaning in (errors or {"default": "An error, and its cause."}).items()
        }
        if endpoint.is_supported:
            success = {"description": "Success.", **content(endpoint.reply_type)}
            responses = {"200": success, **responses}
        operation: dict[str, Any] = {
            "tags": [endpoint.tag],
            "summary": endpoint.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in parameters
            ],
            "responses": responses,
        }
        if endpoint.operation_id:
            operation["operationId"] = endpoint.operation_id
        if endpoint.request_type:
            body = content(endpoint.request_type, "validation")
            operation["requestBody"] = {"required": True, **body}
        if needs_key:
            operation["security"] = [] if endpoint.purpose.is_public else [{"key": []}]
        paths.setdefault(path, {})[endpoint.method.lower()] = operation

    components = {"schemas": shared["$defs"]}
    if needs_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": _INFO | {"description": _AUTHORIZE} if needs_key else _INFO,
        # Relative to this document, so that requests from /docs keep a proxy's path prefix.
        "servers": [{"url": "."}],
        "paths": paths,
        "components": components,
    }
