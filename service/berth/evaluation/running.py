"""Gets a model's result for each example."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from berth.errors import BerthError
from berth.evaluation.examples import Example
from berth.evaluation.masks import guesses, masked_rows
from berth.library.runner import Options, Runner, item_of


def check_can_score(task: str, options: Options) -> None:
    if task == "fill_mask" and options:
        raise BerthError("a fill-mask model is scored on its whole vocabulary, with no options.")
    if options.get("aggregation") == "none":
        raise BerthError("--aggregation none gives tags, and what is scored is entities.")


def results_for(
    runner: Runner, examples: Iterable[Example], options: Options
) -> Iterator[tuple[Example, Any]]:
    """In the form that the task's scorer takes. An example that the model refuses gets a fault."""
    task = runner.model.manifest.task
    if task == "fill_mask":
        yield from ((e, None if e.fault else _guesses(runner, e)) for e in examples)
        return

    def inputs(example: Example) -> list[Any]:
        if example.fault or task == "embedding":
            return list(example.texts.values())
        return [item_of(example.texts)]

    for example, outcome in runner.run(((e, inputs(e)) for e in examples), options):
        if isinstance(outcome, BerthError):
            yield replace(example, fault=outcome.within_field), None
        else:
            yield example, outcome[0] if len(outcome) == 1 else outcome


def was_cut(result: Any) -> bool:
    parts = result if isinstance(result, list) else [result]
    return any(isinstance(part, dict) and part["truncated"] for part in parts)


def _guesses(runner: Runner, example: Example) -> list[Any]:
    """A request can mask only whole pieces of text, and not one token of a word."""
    model = runner.model
    special, text = model.manifest.special_tokens, example.texts["text"]
    return [
        guess
        for row, true_ids in masked_rows(model.tensorizer, special, text, example.gold)
        for guess in guesses(model.run([row], wide=True)[0], true_ids)
    ]
