"""JSON bodies: parses and validates requests within their limits, and writes replies."""

import asyncio
import json
from collections.abc import Callable
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import orjson
from pydantic import GetPydanticSchema
from pydantic_core.core_schema import custom_error_schema

from berth.engine.engine import Reply
from berth.errors import InvalidJsonError, LimitExceededError

_VALUES_PER_INPUT = 32
# Up to this many results are serialized on the event loop, since that hardly delays it.
_INLINE_RESULTS = 16
_TOKENS_PER_RESULT = 64
_VALUES_AT_A_TIME = 1024

T = TypeVar("T")


class JsonParser:
    """The standard library's parser, with limits on nesting and on the number of values.

    orjson would round an integer of over 64 bits, and could not name the field with bad Unicode.
    """

    def __init__(self, max_depth: int, max_inputs: int) -> None:
        self._max_depth = max_depth
        self._max_values = _VALUES_PER_INPUT * (max_inputs + _VALUES_PER_INPUT)

    def parse(self, body: bytes | str) -> object:
        """Parse UTF-8, UTF-16 or UTF-32, whatever the Content-Type, so that `curl -d` works."""
        try:
            if isinstance(body, bytes):
                body = body.decode(json.detect_encoding(body), "surrogatepass")
            self._check_structure(body)
            return json.loads(body)
        except ValueError as error:
            raise InvalidJsonError(f"the body is not JSON: {error}") from None

    def _check_structure(self, text: str) -> None:
        """Check the limits before parsing: tiny values take 40 times their size as objects."""
        # json, orjson and pydantic take neither limit, and ijson is slow on long strings.
        brackets, commas = text.count("[") + text.count("{"), text.count(",")
        if brackets <= self._max_depth and brackets + commas <= self._max_values:
            return
        unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
        marks = np.frombuffer(unescaped, np.uint8)
        marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
        opens = (marks == ord("[")) | (marks == ord("{"))
        closes = (marks == ord("]")) | (marks == ord("}"))
        depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
        if depths.max(initial=0) > (limit := self._max_depth):
            raise InvalidJsonError(
                f"the body's JSON is nested too deeply: the limit is {limit} (--max-json-depth)"
            )
        if np.count_nonzero(opens | (marks == ord(","))) > self._max_values:
            raise LimitExceededError(
                f"the body holds more than the limit of {self._max_values} JSON values, "
                "which follows from --max-inputs"
            )


def must_be(shape: str) -> Any:
    """An annotation that gives a union one plain error, in place of one for each alternative."""
    return GetPydanticSchema(
        lambda union, schema_of: custom_error_schema(
            schema_of(union), "wrong_shape", custom_error_message=f"must be {shape}"
        )
    )


def json_of(content: object) -> bytes:
    """Write JSON. orjson reads arrays directly, and gives each float32 its shortest digits."""
    return orjson.dumps(content, _listed, orjson.OPT_SERIALIZE_NUMPY)


def _listed(values: Any) -> object:
    """Write a lazy iterable in parts, so that its values are never all in memory."""
    if hasattr(values, "tolist"):  # An array that is not contiguous.
        return values.tolist()
    items = iter(values)
    parts = iter(lambda: list(islice(items, _VALUES_AT_A_TIME)), [])
    return orjson.Fragment(b"[%b]" % b",".join(json_of(part)[1:-1] for part in parts))


def weight_of(reply: Reply[Any]) -> int:
    """The cost of serializing a reply, in results. A long text counts as several."""
    return max(len(reply["results"]), reply["usage"]["tokens"] // _TOKENS_PER_RESULT)


async def written(results: int, write: Callable[[], T]) -> T:
    """Call `write`, on a thread if there are many results."""
    return write() if results <= _INLINE_RESULTS else await asyncio.to_thread(write)
