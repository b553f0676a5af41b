"""Finds the role of each graph input: from --inputs, from its name, or from how it is used."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from berth.errors import BerthError
from berth.exporter.converters.onnx_import.reading import SAME_VALUES, stored

# Each role, and its other names.
ROLES = {
    "input_ids": ("input_word_ids", "token_ids", "src_ids"),
    "attention_mask": ("input_mask",),
    "token_type_ids": ("token_type_id", "segment_ids", "input_type_ids", "sent_ids"),
    "mask_positions": ("masked_lm_positions", "masked_positions"),
    "valid_length": ("seq_len", "seq_lens"),
}
_MOST_SEGMENTS = 16


@dataclass(frozen=True)
class Input:
    name: str
    dtype: ir.DataType
    sizes: tuple[int | None, ...]
    """None for an axis that is declared dynamic."""
    presumed: bool = False
    """Whether the role is a guess: an unrecognized input is taken for the attention mask."""


def recognise_inputs(graph: ir.Graph, given: list[str] | None) -> dict[str, Input]:
    """Returns the graph's inputs by role. `given` is the value of --inputs."""
    values = list(graph.inputs)
    names = ", ".join(str(value.name) for value in values)
    fix = f"Give --inputs a role for each of {names}, in that order. Roles: {', '.join(ROLES)}."
    if given is not None and (len(given) != len(values) or not set(given) <= ROLES.keys()):
        raise BerthError(f"--inputs {','.join(given)} does not fit the graph. {fix}")
    roles = list(given) if given else [_by_name(value) or _by_use(value) for value in values]

    inputs = {}
    for value, known in zip(values, roles, strict=True):
        role = known or "attention_mask"
        rank = 1 if role == "valid_length" else 2
        sizes = _sizes(value, rank)
        unexplained = not known and (role in roles or any(_lookups(value)))
        fits = len(sizes) == rank or sizes[rank:] == (1,)
        if unexplained or role in inputs or not fits or value.dtype is None:
            raise BerthError(f"the role of the graph's input {value.name} is not clear. {fix}")
        inputs[role] = Input(str(value.name), value.dtype, sizes, presumed=not known)
    if "input_ids" not in inputs:
        raise BerthError(f"none of the graph's inputs is known to take token ids. {fix}")
    return inputs


def _sizes(value: ir.Value, rank: int) -> tuple[int | None, ...]:
    axes = [None] * rank if value.shape is None else value.shape
    return tuple(axis if isinstance(axis, int) and axis > 0 else None for axis in axes)


def _by_name(value: ir.Value) -> str | None:
    name = str(value.name).lower().removesuffix(":0")
    return next((role for role, others in ROLES.items() if name in (role, *others)), None)


def _by_use(value: ir.Value) -> str | None:
    if value.shape is not None and len(value.shape) == 1:
        return "valid_length"
    tables = [table for table in _lookups(value) if table is not None]
    if not tables or "position" in str(value.name).lower():
        return None
    return "token_type_ids" if max(tables) <= _MOST_SEGMENTS else "input_ids"


def _lookups(value: ir.Value) -> Iterator[int | None]:
    """For each Gather that `value` indexes: the rows of its table, or None if that is computed."""
    for node, place in value.uses():
        if node.op_type == "Gather" and place == 1:
            table = stored(node.inputs[0], 2)
            yield None if table is None else table.shape.numpy()[0]
        elif node.op_type in SAME_VALUES and place == 0:
            yield from _lookups(node.outputs[0])
