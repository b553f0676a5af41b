"""What an HTTP adapter declares (`Endpoint`), receives and returns."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import Annotated, Any, ClassVar

from pydantic import Field
from typing_extensions import TypedDict

from berth.engine.engine import Engine
from berth.engine.trace import Trace
from berth.errors import BerthError, NotReadyError, OverloadedError, UnauthorizedError
from berth.protocols.bodies import JsonParser, json_of


@dataclass(slots=True)
class HttpResponse:
    """A whole reply. The server adds its length, and the headers of the request's trace."""

    body: bytes = b""
    media_type: str = "application/json"
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


def json_response(content: object) -> HttpResponse:
    return HttpResponse(json_of(content))


class Error(TypedDict):
    error: Annotated[str, Field(description="What is wrong, where, and the limit if there is one.")]
    code: str


ErrorDetail = Annotated[str, Field(description="The message again, where Jina's clients read it.")]


class ErrorFormat:
    """How an API reports an error. This class is Berth's own format, and other APIs subclass it."""

    body_type: ClassVar[Any] = Error

    def status(self, error: BerthError) -> int:
        return error.status

    def body(self, error: BerthError) -> object:
        return Error(error=str(error), code=error.code)

    def response(self, error: BerthError) -> HttpResponse:
        headers = {}
        if isinstance(error, OverloadedError):
            headers["retry-after"] = str(error.retry_after)
        if isinstance(error, UnauthorizedError):
            headers["www-authenticate"] = "Bearer"
        # The standard encoder escapes to ASCII, so even half of a surrogate pair can be quoted.
        body = json.dumps(self.body(error)).encode()
        return HttpResponse(body, status=self.status(error), headers=headers)


BERTH_ERRORS = ErrorFormat()


@dataclass(slots=True)
class HttpRequest:
    """A request whose body has been read, with the engine that answers it."""

    engine: Engine
    parser: JsonParser
    trace: Trace
    headers: Mapping[bytes, bytes]
    """The headers, by lowercase name."""
    path_params: Mapping[str, str]
    errors: ErrorFormat
    """The endpoint's format. A handler that delegates to another API replaces it."""
    is_authorized: bool = True
    """False if the server requires an API key, and a request to a public endpoint has none."""
    body: bytes = b""

    def json(self) -> object:
        return self.parser.parse(self.body)

    def check_ready(self) -> None:
        """Raise unless the server is ready. The cause may name a model, so it needs an API key."""
        try:
            self.engine.check_ready()
        except NotReadyError as error:
            if self.is_authorized:
                raise
            raise type(error)("the server is not ready. Send an API key to see why.") from None


Handler = Callable[[HttpRequest], Awaitable[HttpResponse]]


class Purpose(Enum):
    """What an endpoint is for, which decides how the server treats its requests."""

    INFERENCE = auto()
    """Counted in the metrics, traced, and held to the limits on replies."""
    METADATA = auto()
    METRICS = auto()
    """Answered even past `--max-connections`."""
    HEALTH = auto()
    """Answered even past `--max-connections`, and with no API key, since probes carry none."""
    PAGE = auto()
    """Needs no API key, since a page names no model. Left out of the OpenAPI schema."""

    @property
    def is_public(self) -> bool:
        return self in (Purpose.HEALTH, Purpose.PAGE)


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One method on one path. The server's routing and its OpenAPI schema both come from these."""

    method: str
    path: str
    """A Starlette template, such as `/models/{name:path}`."""
    handler: Handler
    summary: str = ""
    request_type: Any = None
    """The type that validates the JSON body."""
    reply_type: Any = None
    """The type of the JSON reply. `str` is plain text, and None is an empty reply."""
    _: KW_ONLY
    purpose: Purpose = Purpose.METADATA
    tag: str = ""
    """The endpoint's heading in `/docs`."""
    task: str = ""
    """The task's name for metrics and logs, if the path alone decides it."""
    operation_id: str = ""
    errors: ErrorFormat = BERTH_ERRORS
    error_statuses: tuple[int, ...] = ()
    """The statuses that the schema lists one by one. With none, it has one default error."""
    is_supported: bool = True
    """If False, the endpoint always returns an error, and the schema lists no success."""
