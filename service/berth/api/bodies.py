"""Reads request bodies within the size limit, and writes JSON replies."""

import json

from fastapi import Request, Response
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from berth.errors import BodyTooLargeError, ClientLeftError, InvalidJsonError


async def read_body(request: Request, max_bytes: int) -> bytes:
    """A declared length is refused before any of the body is read; chunks, as they add up."""
    _check_size(int(request.headers.get("content-length", 0)), max_bytes)
    if request.headers.get("content-encoding", "identity") != "identity":
        raise InvalidJsonError("the body is compressed (Content-Encoding). Send it as it is.")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            _check_size(len(body), max_bytes)
    except ClientDisconnect:
        raise ClientLeftError("the client left before it had sent the body") from None
    return bytes(body)


def parse_json(body: bytes) -> object:
    """Whatever its Content-Type says, so that a bare `curl -d` works."""
    try:
        return json.loads(body)
    except ValueError as error:
        raise InvalidJsonError(f"the body is not JSON: {error}") from None
    except RecursionError:
        raise InvalidJsonError("the body's JSON is nested too deeply") from None


def json_response(content: object) -> Response:
    return Response(to_json(content), media_type="application/json")


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise BodyTooLargeError(
            f"the body is over the limit of {max_bytes} bytes (--max-body-bytes)"
        )
