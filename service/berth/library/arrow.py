"""Arrow's arrays and tables as inputs. pyarrow is optional, so it is never imported here."""

import sys
from collections.abc import Iterator
from typing import Any

from berth.errors import InvalidRequestError, clip
from berth.tasks.base import item_of


def is_arrow(inputs: object) -> bool:
    pa = sys.modules.get("pyarrow")
    return bool(pa and isinstance(inputs, pa.Array | pa.ChunkedArray | pa.Table | pa.RecordBatch))


def arrow_items(inputs: Any) -> Iterator[object]:
    """Yields the inputs one by one, to avoid copying a large array. The engine checks types."""
    if hasattr(inputs, "column_names"):
        if len(set(inputs.column_names)) < inputs.num_columns:
            raise InvalidRequestError("two columns have the same name", field="inputs")
        inputs = inputs.to_struct_array()
    for index, scalar in enumerate(inputs):
        try:
            value = scalar.as_py()
        except UnicodeDecodeError:
            raise InvalidRequestError("not valid UTF-8", index=index) from None
        fields = value if isinstance(value, dict) else {"": value}
        for name, part in fields.items():
            if part is None:
                raise InvalidRequestError(
                    "is null. Drop or fill the nulls first.",
                    index=index,
                    path=name and f".{clip(name)}",
                    joiner=" ",
                )
        yield item_of(value) if isinstance(value, dict) else value
