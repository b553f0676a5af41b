"""Translates the protocol's tensors and parameters to an engine request, and its reply back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from berth.engine.engine import Engine
from berth.engine.trace import Trace
from berth.errors import InvalidJsonError, InvalidRequestError, clip
from berth.protocols.bodies import JsonParser, json_of, weight_of, written
from berth.protocols.oip.metadata import RESULT, output_datatypes
from berth.protocols.oip.tensors import InputTensor, OutputTensor
from berth.tasks import AnyTask, json_options, task_for, without_off_switch
from berth.tasks.columns import flatten
from berth.tasks.limits import RequestBudget

# Clients add these by themselves. They are not the task's options.
_PROTOCOL_PARAMETERS = {"binary_data_output", "content_type", "priority", "timeout"}
_MICROSECONDS = 1e6


@dataclass(frozen=True)
class Inference:
    """The outputs of one request, and the version that gave them."""

    model: str
    version: str
    outputs: list[OutputTensor]

    @property
    def count(self) -> int:
        return self.outputs[0].shape[0]


async def infer(
    engine: Engine,
    parser: JsonParser,
    wanted: str,
    inputs: Sequence[InputTensor],
    parameters: Mapping[str, Any],
    output_names: Sequence[str],
    trace: Trace,
    deadline: float | None = None,
) -> Inference:
    """Run a model for REST or gRPC. No `output_names` means all. `deadline` is seconds from now."""
    timeout = min(filter(None, (_timeout(parameters), deadline)), default=None)
    with await engine.router.lease(wanted, trace, timeout=timeout) as model:
        options = _options(parameters, parser)
        task = task_for(model.manifest, options)
        datatypes = output_datatypes(task)
        trace.task = task.name
        if unknown := [name for name in output_names if name not in datatypes]:
            known = ", ".join(datatypes)
            raise InvalidRequestError(
                f"no output {clip(unknown[0])!r}. The model has: {known}.", field="outputs"
            )
        items = _items(task, inputs, RequestBudget(engine.settings.limits))
        payload = options | {"inputs": items}
        reply = await engine.predict(task, payload, trace, model=model, timeout=timeout)
        del model  # The cache may now unload it.

    def output(name: str) -> OutputTensor:
        cells = [
            json_of(result).decode() if name == RESULT else flatten(task, result)[name]
            for result in reply["results"]
        ]
        return OutputTensor.of(name, datatypes[name], inputs[0].shape, cells)

    names = dict.fromkeys(output_names or datatypes)
    outputs = await written(weight_of(reply), lambda: list(map(output, names)))
    return Inference(reply["model"], str(reply["version"]), outputs)


def _items(
    task: type[AnyTask], inputs: Sequence[InputTensor], budget: RequestBudget
) -> list[object]:
    names = [tensor.name for tensor in inputs]
    required = {name for name, needed in task.fields.items() if needed}
    if not required <= set(names) <= set(task.fields) or len(set(names)) < len(names):
        expected = ", ".join(n if n in required else f"{n} (optional)" for n in task.fields)
        raise InvalidRequestError(
            f"must be {expected}, not {clip(', '.join(names)) or 'none'}", field="inputs"
        )
    counts = {tensor.count() for tensor in inputs}
    if len(counts) > 1:
        raise InvalidRequestError(
            f"{' and '.join(names)} must hold the same number of texts", field="inputs"
        )
    budget.check("inputs", counts.pop(), "max_inputs")
    rows = zip(*(tensor.texts() for tensor in inputs), strict=True)
    if len(task.fields) == 1:
        return [text for (text,) in rows]
    return [dict(zip(names, row, strict=True)) for row in rows]


def _options(parameters: Mapping[str, Any], parser: JsonParser) -> dict[str, Any]:
    options = {
        name: value
        for name, value in without_off_switch(parameters).items()
        if name not in _PROTOCOL_PARAMETERS and not name.startswith("triton_")
    }
    structured = json_options() if options else ()
    for name, value in options.items():
        if name in ("model", "inputs"):
            raise InvalidRequestError("unknown parameter", field=name)
        if isinstance(value, str) and name in structured:  # Lists and objects arrive as JSON text.
            try:
                options[name] = parser.parse(value)
            except InvalidJsonError:
                raise InvalidRequestError("not a JSON list or object", field=name) from None
    return options


def _timeout(parameters: Mapping[str, Any]) -> float | None:
    microseconds = parameters.get("timeout", 0)
    if not isinstance(microseconds, int) or not 0 <= microseconds < 2**64:
        raise InvalidRequestError("must be a whole number of microseconds", field="timeout")
    return microseconds / _MICROSECONDS or None
