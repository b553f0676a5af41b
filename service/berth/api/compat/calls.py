"""A request in another service's words, put to the engine in Berth's."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel

from berth.api.bodies import read_fields
from berth.api.compat import options
from berth.api.endpoints import Endpoint, Gateway
from berth.api.replies import json_response
from berth.engine.engine import Engine, Reply
from berth.engine.trace import Trace
from berth.errors import InvalidRequestError, LimitExceededError
from berth.tasks import AnyTask
from berth.tasks.base import Text


class _Named(BaseModel):
    model: Text | None = None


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
        """`names` has Berth's name for each of the route's own fields."""
        self.trace.task = task.name
        fields = options.honoured_fields(task, names)
        request, given_as = options.translate(given, fields)
        model = self.engine.catalog.find_for(task, read_fields(_Named, request).model)
        self.trace.model = model.name
        options.refuse_others(given, fields, model.manifest)
        # A task that has no such option still says whether it truncated, which is checked here.
        has_option = "overflow" in task.request_type.model_fields
        if (overflow := None if has_option else request.pop("overflow", None)) == "window":
            raise options.refusal(given_as["overflow"])
        try:
            reply = await self.engine.predict(task, request, self.trace)
            cut = [index for index, result in enumerate(reply["results"]) if result["truncated"]]
            if cut and overflow == "error":
                name = given_as["overflow"]
                raise LimitExceededError(f"inputs[{cut[0]}]: too long, and {name} forbids cutting")
        except InvalidRequestError as error:
            message = re.sub(r"^\w+(?=[:\[])", lambda m: given_as.get(m[0], m[0]), str(error))
            raise type(error)(message) from None
        self.truncated = len(cut)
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
