"""`POST /v1/...`: one route for each task."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute

from berth.api.bodies import json_response, parse_json, read_body
from berth.api.disconnects import WhileConnected
from berth.api.errors import documented
from berth.api.openapi import request_body
from berth.engine.engine import Engine, Reply
from berth.tasks import ROUTED, AnyTask


class _DirectRoute(APIRoute):
    """Calls the endpoint directly: FastAPI's dependency solving costs time even with none."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


def add_predict_routes(app: FastAPI, engine: Engine, max_body_bytes: int) -> None:
    for task in ROUTED:
        _add_route(app, engine, task, max_body_bytes)
    # Routes are tried in order, and FastAPI has put those of /docs first.
    app.router.routes.sort(key=lambda route: not isinstance(route, _DirectRoute))


def _add_route(app: FastAPI, engine: Engine, task: type[AnyTask], max_body_bytes: int) -> None:
    async def predict(request: Request) -> Response:
        with engine.metrics.trace(task.name) as trace:
            payload = parse_json(await read_body(request, max_body_bytes))
            with WhileConnected(request):
                return json_response(await engine.predict(task, payload, trace))

    generic_reply: Any = Reply
    app.router.add_api_route(
        f"/v1/{task.route}",
        predict,
        methods=["POST"],
        route_class_override=_DirectRoute,
        tags=["Tasks"],
        summary=task.summary,
        operation_id=task.route.replace("-", "_"),
        response_model=generic_reply[task.result_type],
        responses=documented(),
        openapi_extra=request_body(task),
    )
