"""A row that two models answer differently, cut down to what a reader needs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from berth.evaluation.answers import Answer
from berth.evaluation.correlation import cosine
from berth.evaluation.entities import Marked
from berth.evaluation.examples import Example, Texts
from berth.evaluation.retrieval import mean_maxsim


class Change(NamedTuple):
    place: str
    input: Texts
    expected: Any
    a: Any
    b: Any
    verdict: str | None
    """`fixed` or `broken`, if one model is wholly right and the other is not."""


def brief_answer(results: list[Any], vocabulary: Mapping[int, str]) -> dict[str, Any]:
    """The parts of a model's answer that a report shows. Empty for a single embedding."""
    match results:
        case [{"embeddings": _} as query, document]:
            return {"maxsim": mean_maxsim(query, document)}
        case [first, second]:
            return {"cosine": cosine(first, second)}
        case [{"labels": labels}]:
            return {"labels": labels}
        case [{"entities": entities}]:
            return {"entities": [_fields(e, "label", "text", "start", "end") for e in entities]}
        case [{"answers": answers}]:
            return {"answers": [_fields(each, "text", "start", "end") for each in answers[:1]]}
        case [{"masks": masks}]:
            return {"tokens": [vocabulary.get(m["candidates"][0]["token_id"]) for m in masks]}
    return _fields(results[0], "label", "confidence", "unsure", "score")


def brief_gold(example: Example) -> Any:
    """An example's gold, as a report shows it.

    None if it has none, or if it is part of the text.
    """
    match example.gold:
        case Marked(entities):
            text = example.texts["text"]
            return [
                {"label": label, "text": text[start:end], "start": start, "end": end}
                for start, end, label in entities
            ]
        case frozenset(labels):
            return sorted(labels)
        case [Answer(), *_]:
            return [answer.text for answer in example.gold]
        case list():
            return None
    return example.gold


def _fields(result: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: result[name] for name in names if name in result}
