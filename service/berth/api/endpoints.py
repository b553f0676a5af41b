"""What every route that runs a model does around its own work."""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response

from berth.api.bodies import Bodies
from berth.api.disconnects import WhileConnected
from berth.api.replies import counted
from berth.api.tracing import trace_of
from berth.engine.engine import Engine
from berth.engine.trace import Trace

Answer = Callable[[Request, bytes, Trace], Awaitable[Response]]
Endpoint = Callable[[Request], Coroutine[Any, Any, Response]]


@dataclass(frozen=True)
class Gateway:
    engine: Engine
    bodies: Bodies

    def endpoint(self, answer: Answer, task: str = "") -> Endpoint:
        """Counts the request, reads its body, and drops its work if the client leaves."""

        async def endpoint(request: Request) -> Response:
            trace = trace_of(request.scope)
            trace.task = task
            with self.engine.metrics.counting(trace), self.bodies.holding() as share:
                body = await self.bodies.read(request, share)
                with WhileConnected(request):
                    response = await answer(request, body, trace)
                return counted(response, self.engine.replies)

        return endpoint
