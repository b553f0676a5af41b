"""Reads request bodies within their limits, and writes JSON replies."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from fastapi import Request, Response
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from berth.api.settings import GatewaySettings
from berth.errors import (
    BodyTooLargeError,
    ClientLeftError,
    InvalidJsonError,
    InvalidRequestError,
    LimitExceededError,
    OverloadedError,
    describe_invalid,
)

# Large bodies must not crowd these out, so they are bounded only by the number of requests.
_SMALL_BYTES = 16 * 1024
_VALUES_PER_INPUT = 32

CUT_OFF = "berth.cut_off"
"""In a request's scope: the error with which its connection was closed."""

FieldsT = TypeVar("FieldsT", bound=BaseModel)
Hold = Callable[[int], None]


class Bodies:
    """Shared by both listeners, on one event loop."""

    def __init__(self, settings: GatewaySettings, max_inputs: int) -> None:
        self._settings = settings
        self._max_values = _VALUES_PER_INPUT * (max_inputs + _VALUES_PER_INPUT)
        self._pending_bytes = 0

    @contextmanager
    def holding(self) -> Iterator[Hold]:
        """For the life of one request. Call what it yields with each size that the body reaches.

        The queue is bounded in time, which does not bound this: a long text may be little work.
        """
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._check_size(size)
            if size > _SMALL_BYTES:
                others, limit = self._pending_bytes - held, self._settings.max_pending_bytes
                if others and others + size > limit:
                    raise OverloadedError(
                        f"requests in progress hold the limit of {limit} bytes "
                        "(--max-pending-bytes). Try again later.",
                        retry_after=1,
                    )
                self._pending_bytes, held = others + size, size

        try:
            yield hold
        finally:
            self._pending_bytes -= held

    async def read(self, request: Request, hold: Hold) -> bytes:
        """A declared length is refused before any of the body is read; chunks, as they add up."""
        self._check_size(int(request.headers.get("content-length", 0)))
        if request.headers.get("content-encoding", "identity") != "identity":
            raise InvalidJsonError("the body is compressed (Content-Encoding). Send it as it is.")
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                hold(len(body))
        except ClientDisconnect:
            left = ClientLeftError("the client left before it had sent the body")
            raise request.scope.get(CUT_OFF, left) from None
        return bytes(body)

    def parse(self, body: bytes) -> object:
        """Whatever its Content-Type says, so that a bare `curl -d` works."""
        try:
            opens, commas = body.count(b"[") + body.count(b"{"), body.count(b",")
            if opens > self._settings.max_json_depth or opens + commas > self._max_values:
                self._check_structure(body.decode(json.detect_encoding(body), "surrogatepass"))
            return json.loads(body)
        except ValueError as error:
            raise InvalidJsonError(f"the body is not JSON: {error}") from None

    def _check_structure(self, text: str) -> None:
        """Before parsing, since tiny values take forty times their size as objects."""
        unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
        marks = np.frombuffer(unescaped, np.uint8)
        marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
        opens = (marks == ord("[")) | (marks == ord("{"))
        closes = (marks == ord("]")) | (marks == ord("}"))
        depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
        if depths.max(initial=0) > (limit := self._settings.max_json_depth):
            raise InvalidJsonError(
                f"the body's JSON is nested too deeply: the limit is {limit} (--max-json-depth)"
            )
        if np.count_nonzero(opens | (marks == ord(","))) > self._max_values:
            raise LimitExceededError(
                f"the body holds more than the limit of {self._max_values} JSON values, "
                "which follows from --max-inputs"
            )

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise BodyTooLargeError(
                f"the body is over the limit of {limit} bytes (--max-body-bytes)"
            )


def read_fields(kind: type[FieldsT], given: object) -> FieldsT:
    """For the fields that a route itself acts on. The engine validates the rest."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise InvalidRequestError(describe_invalid(error)) from None


def json_response(content: object) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")
