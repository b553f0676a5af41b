"""`POST /v1/...`: one route for each task."""

from typing import Any

from fastapi import FastAPI, Request, Response

from berth.api.bodies import json_response, parse_json, read_body
from berth.api.errors import documented
from berth.api.openapi import request_body
from berth.engine.engine import Engine, Reply
from berth.tasks import TASKS, AnyTask


def add_predict_routes(app: FastAPI, engine: Engine, max_body_bytes: int) -> None:
    for task in TASKS.values():
        _add_route(app, engine, task, max_body_bytes)


def _add_route(app: FastAPI, engine: Engine, task: type[AnyTask], max_body_bytes: int) -> None:
    generic_reply: Any = Reply

    @app.post(
        f"/v1/{task.route}",
        tags=["Tasks"],
        summary=task.summary,
        operation_id=task.route.replace("-", "_"),
        response_model=generic_reply[task.result_type],
        responses=documented(),
        openapi_extra=request_body(task),
    )
    async def predict(request: Request) -> Response:
        with engine.metrics.trace(task.name) as trace:
            payload = parse_json(await read_body(request, max_body_bytes))
            return json_response(await engine.predict(task, payload, trace))
