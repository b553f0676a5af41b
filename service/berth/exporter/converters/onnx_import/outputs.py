"""Finds the graph output for a task, from a trial run, since declared shapes say too little."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from berth.backends.base import Floats
from berth.errors import BerthError
from berth.tasks import AnyTask, heads
from berth.tasks.heads import Per

# The names of an encoder's outputs before any head, in order of preference as an embedding.
_STATES = ("sentence_embedding", "last_hidden_state", "token_embeddings", "sequence_output")
_POOLED = ("pooler_output", "pooled_output")


@dataclass(frozen=True)
class Size:
    batch: int
    sequence: int
    masks: int

    def leading_axes(self, per: Per) -> tuple[int, ...]:
        return (self.batch,) if per == "batch" else (self.batch, getattr(self, per))


@dataclass(frozen=True)
class Output:
    names: tuple[str, ...]
    """The graph's outputs to serve. Several are joined on the last axis, like start and end."""
    per: Per
    """Whether there is a vector for each row, token or mask."""
    width: int
    probabilities: bool = False
    """Whether the graph has applied a softmax, which serving would do again."""
    before_sigmoid: bool = False
    """Whether to serve what goes into the graph's last sigmoid, in place of its result."""


def recognise_output(
    results: Mapping[str, Floats],
    size: Size,
    task: type[AnyTask],
    given: list[str] | None,
    *,
    takes_masks: bool,
    vocabulary: int,
) -> Output:
    listed = ", ".join(f"{name} {list(np.shape(array))}" for name, array in results.items())
    seen = f"For a batch of {size.batch} with {size.sequence} tokens, the graph gives {listed}."
    if given and (unknown := [name for name in given if name not in results]):
        raise BerthError(f"--outputs: there is no {unknown[0]}. {seen}")
    names = given or _without_states(results, task)
    kinds: dict[heads.HeadKind, list[Per]] = {
        heads.MASK: ["masks" if takes_masks else "sequence"],
        heads.POOLING: ["sequence", "batch"],
    }
    found = [
        Output((name,), per, width)
        for name in names
        for per in kinds.get(task.head, [task.head.per])
        if (width := width_of(results[name], size, per))
    ]
    if task.head is heads.ANSWER:
        found = _with_halves_joined(found, in_order=bool(given))
    elif task.head is heads.MASK:
        found = [output for output in found if output.width >= vocabulary]
    if not found or (given and [len(output.names) for output in found] != [len(given)]):
        wide = f" over the tokenizer's {vocabulary} tokens" if task.head is heads.MASK else ""
        raise BerthError(f"no output is that of a trained {task.name} head{wide}. {seen}")
    named = [output for name in ("logits", *_STATES) for output in found if name in output.names]
    if any(output.per == "batch" for output in found):  # Prefer the graph's own pooled output.
        named = [output for output in named if output.per == "batch"]
    if len(found) > 1 and not named:
        raise BerthError(f"several outputs could be for {task.name}. {seen} Choose with --outputs.")
    output = (named or found)[0]
    softened = task.head is not heads.POOLING and _sum_to_one(results, output, size, task)
    return replace(output, probabilities=softened)


def width_of(array: Floats, size: Size, per: Per) -> int:
    """The width of `array`'s vectors, or 0 if it does not have one vector for each of `per`.

    The leading axes may be flattened.
    """
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f":
        return 0
    leading = size.leading_axes(per)
    if array.shape == leading or (array.size == 1 and leading == (1,)):
        return 1
    return array.shape[-1] if array.shape[:-1] in (leading, (np.prod(leading),)) else 0


def _without_states(results: Mapping[str, Floats], task: type[AnyTask]) -> list[str]:
    """The names of the outputs that could serve `task`.

    For a task with a head, this omits hidden states, which could be mistaken for class logits.
    """
    if task.head is heads.POOLING:
        return [name for name in results if name not in ("logits", *_POOLED)]
    shapes = {name: np.shape(array) for name, array in results.items()}
    widths = [{shape[-1:] for shape in shapes.values() if len(shape) == rank} for rank in (2, 3)]
    pooled_and_not = widths[0] & widths[1]
    return [
        name
        for name, shape in shapes.items()
        if name == "logits" or not (name in (*_STATES, *_POOLED) or shape[-1:] in pooled_and_not)
    ]


def _with_halves_joined(found: list[Output], *, in_order: bool) -> list[Output]:
    whole = [output for output in found if output.width == 2]
    halves = [output.names[0] for output in found if output.width == 1]
    if len(halves) != 2:
        return whole
    if not in_order:
        halves.sort(key=lambda name: "start" not in name.lower())
    return [*whole, Output(tuple(halves), "sequence", 2)]


def _sum_to_one(
    results: Mapping[str, Floats], output: Output, size: Size, task: type[AnyTask]
) -> bool:
    shape = (*size.leading_axes(output.per), -1)
    values = np.concatenate([results[name].reshape(shape) for name in output.names], axis=-1)
    totals = values.sum(axis=1 if task.head is heads.ANSWER else -1, dtype=np.float64)
    return output.width > 1 and bool((values >= 0).all() and np.allclose(totals, 1, atol=1e-4))
