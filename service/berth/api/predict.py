"""`POST /v1/...`: one route for each task."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute

from berth.api.bodies import json_response
from berth.api.endpoints import Endpoint, Gateway
from berth.api.errors import documented
from berth.api.openapi import request_body
from berth.engine.engine import Reply
from berth.engine.trace import Trace
from berth.tasks import ROUTED, AnyTask


class _DirectRoute(APIRoute):
    """Calls the endpoint directly: FastAPI's dependency solving costs time even with none."""

    def get_route_handler(self) -> Endpoint:
        return self.endpoint


def add_predict_routes(app: FastAPI, gateway: Gateway) -> None:
    for task in ROUTED:
        _add_route(app, gateway, task)
    # Routes are tried in order, and FastAPI has put those of /docs first.
    app.router.routes.sort(key=lambda route: not isinstance(route, _DirectRoute))


def _add_route(app: FastAPI, gateway: Gateway, task: type[AnyTask]) -> None:
    async def predict(_: Request, body: bytes, trace: Trace) -> Response:
        return json_response(await gateway.engine.predict(task, gateway.bodies.parse(body), trace))

    generic_reply: Any = Reply
    app.router.add_api_route(
        f"/v1/{task.route}",
        gateway.endpoint(predict, task.name),
        methods=["POST"],
        route_class_override=_DirectRoute,
        tags=["Tasks"],
        summary=task.summary,
        operation_id=task.route.replace("-", "_"),
        response_model=generic_reply[task.result_type],
        responses=documented(),
        openapi_extra=request_body(task),
    )
