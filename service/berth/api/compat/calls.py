"""A request in another service's words, put to the engine in Berth's."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response

from berth.api.bodies import json_response
from berth.api.endpoints import Endpoint, Gateway
from berth.engine.engine import Engine, Reply
from berth.engine.trace import Trace
from berth.errors import InvalidRequestError
from berth.tasks import AnyTask


@dataclass
class Call:
    engine: Engine
    trace: Trace
    path_params: Mapping[str, str]
    body: dict[str, Any]
    truncated: int = 0

    async def ask(
        self, task: type[AnyTask], given: Mapping[str, Any], names: Mapping[str, str]
    ) -> Reply[Any]:
        """`names` has Berth's name for each of the `given` fields that count. Null is left out."""
        self.trace.task = task.name
        payload = {ours: given[key] for key, ours in names.items() if given.get(key) is not None}
        try:
            reply = await self.engine.predict(task, payload, self.trace)
        except InvalidRequestError as error:
            theirs = {ours: key for key, ours in names.items()}
            message = re.sub(r"^\w+(?=[:\[])", lambda m: theirs.get(m[0], m[0]), str(error))
            raise type(error)(message) from None
        self.truncated = sum(result["truncated"] for result in reply["results"])
        return reply


def endpoint(gateway: Gateway, translate: Callable[[Call], Awaitable[object]]) -> Endpoint:
    async def answer(request: Request, body: bytes, trace: Trace) -> Response:
        if not isinstance(payload := gateway.bodies.parse(body), dict):
            raise InvalidRequestError("the request must be an object")
        call = Call(gateway.engine, trace, request.path_params, payload)
        response = json_response(await translate(call))
        if call.truncated:
            response.headers["X-Berth-Truncated"] = str(call.truncated)
        return response

    return gateway.endpoint(answer)
