"""They follow specifications of their own, so they stay out of Berth's OpenAPI schema."""

from fastapi import FastAPI

from berth.api.compat import cohere, hugging_face, openai
from berth.api.compat.calls import endpoint
from berth.api.endpoints import Gateway

_ROUTES = {
    "/models/{name:path}": hugging_face.infer,
    "/v1/embeddings": openai.embed,
    "/v1/rerank": cohere.rerank,
    "/v2/rerank": cohere.rerank,
}


def add_compat_routes(app: FastAPI, gateway: Gateway) -> None:
    for path, translate in _ROUTES.items():
        app.add_route(path, endpoint(gateway, translate), ["POST"])
