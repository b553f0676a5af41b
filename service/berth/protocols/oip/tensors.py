"""The protocol's tensors, and their binary form."""

import struct
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from berth.errors import InvalidRequestError, clip

DATATYPES = {str: "BYTES", float: "FP32", int: "INT64", list: "FP32"}

MOST_TENSORS = 16

_LENGTH = struct.Struct("<I")
_LITTLE_ENDIAN = {"FP32": "<f4", "INT64": "<i8"}
_VECTOR = (list, np.ndarray)


def check_output_parameters(name: str, parameters: Container[str]) -> None:
    """Refuse Triton's extensions that would change an output, or send it elsewhere."""
    for parameter in ("classification", "shared_memory_region"):
        if parameter in parameters:
            raise InvalidRequestError(
                f"the parameter {parameter} is not supported", field=clip(name)
            )


@dataclass(frozen=True)
class InputTensor:
    """A request's tensor of texts, from REST or gRPC."""

    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | Sequence[Any]
    """The binary form, or the elements."""

    def count(self) -> int:
        """How many texts the tensor says it holds."""
        if self.datatype != "BYTES":
            raise InvalidRequestError(f"must be BYTES, not {clip(self.datatype)}", field=self.name)
        if not self.shape or self.shape[0] < 0 or list(self.shape[1:]) not in ([], [1]):
            raise InvalidRequestError("the shape must be [n] or [n, 1]", field=self.name)
        return self.shape[0]

    def texts(self) -> list[Any]:
        """The decoded texts. Elements from JSON stay as they are, for the engine to check."""
        count = self.count()
        elements = self._unpack(self.data, count) if isinstance(self.data, bytes) else self.data
        if len(elements) != count:
            raise InvalidRequestError(
                f"its data does not have the {count} texts that its shape declares", field=self.name
            )
        return [self._text(index, element) for index, element in enumerate(elements)]

    def _text(self, index: int, element: Any) -> Any:
        if isinstance(element, list) and len(element) == 1:  # A row of [n, 1], nested.
            element = element[0]
        try:
            return element.decode() if isinstance(element, bytes) else element
        except UnicodeDecodeError:
            raise InvalidRequestError("not valid UTF-8", field=self.name, index=index) from None

    def _unpack(self, raw: bytes, count: int) -> list[bytes]:
        # tritonclient's own parser has no bound on the count, and trusts every length.
        elements: list[bytes] = []
        start = 0
        while len(elements) < count and start + _LENGTH.size <= len(raw):
            end = start + _LENGTH.size + _LENGTH.unpack_from(raw, start)[0]
            elements.append(raw[start + _LENGTH.size : end])
            start = end
        if start != len(raw):
            raise InvalidRequestError(
                f"its binary data is not {count} texts, each after its 4-byte length",
                field=self.name,
            )
        return elements


@dataclass(frozen=True)
class OutputTensor:
    """A reply's tensor, with a row for each input."""

    name: str
    datatype: str
    shape: Sequence[int]
    rows: list[Any]

    @classmethod
    def of(cls, name: str, datatype: str, shape: Sequence[int], rows: list[Any]) -> Self:
        """A tensor of `rows`. Single values take the input's `shape`, and vectors `[n, width]`."""
        is_vector = isinstance(rows[0], _VECTOR)
        return cls(name, datatype, [len(rows), len(rows[0])] if is_vector else shape, rows)

    def values(self) -> object:
        """The elements in row-major order, for JSON. Vectors become one flat array."""
        return np.concatenate(self.rows) if isinstance(self.rows[0], _VECTOR) else self.rows

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": self.datatype, "shape": list(self.shape)}

    def pack(self) -> bytes:
        if self.datatype != "BYTES":
            return np.array(self.rows, _LITTLE_ENDIAN[self.datatype]).tobytes()
        return b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, self.rows))
