"""Honours or refuses the fields that a route does not define, but that would change its answer.

Such fields are options of Berth, transformers' pipelines, TEI, vLLM, Jina and Voyage.
Clients send many by default, so a value is accepted if it matches what Berth does anyway.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from berth.errors import InvalidRequestError
from berth.repository.manifest import Manifest
from berth.tasks import AnyTask
from berth.tasks.base import choices_of
from berth.tasks.defaults import asks_for_windows
from berth.tasks.prepared import Prepared
from berth.tokenization.tensorizer import TokenSequence

Fields = Mapping[str, Any]

_OVERFLOW_FIELDS = ("overflow", "truncate", "truncation")
_OVERFLOWS = {
    **dict.fromkeys(("truncate", "true", "1", "yes", "on", "y", "t", "longest_first"), "truncate"),
    **dict.fromkeys(
        ("error", "false", "0", "no", "off", "n", "f", "none", "do_not_truncate"), "error"
    ),
    "window": "window",
}

_LENGTH_FIELDS = ("max_length", "truncate_prompt_tokens")
_TRUNCATION_FIELDS = (*_OVERFLOW_FIELDS, *_LENGTH_FIELDS, "truncation_direction", "truncation_side")
_SIDES = {"start": "left", "end": "right"}
_ONLY = {"only_first": 0, "only_second": 1}

_ALIASES = {
    "normalized": "normalize",
    "output_dimension": "dimensions",
    "task": "input_type",
    "topk": "top_k",
    "multi_class": "multi_label",
    "truncation_direction": "truncation_side",
    **dict.fromkeys(_OVERFLOW_FIELDS, "overflow"),
}
# Other services' replies have no field for what these options add.
_NOT_IN_REPLIES = {"threshold", "return_windows"}
_TOKENIZER_FIELDS = ("tokenizer_kwargs", "tokenize_kwargs")
_TOKENIZER_OPTIONS = {"truncation", "max_length", "padding", "add_special_tokens"}

_Agrees = Callable[[Any, Fields, Manifest], bool]
"""Whether a value asks for what Berth does anyway, given the request in Berth's names."""


def _one_of(*values: str) -> _Agrees:
    return lambda value, *_: str(value).lower() in values


def _grouping(value: Any, request: Fields, _: Manifest) -> bool:
    return bool(value) == (request.get("aggregation") != "none")


def _subwords(value: Any, request: Fields, _: Manifest) -> bool:
    aggregation = request.get("aggregation")
    return aggregation == "none" or bool(value) == (aggregation != "simple")


def _all_scores(value: Any, request: Fields, manifest: Manifest) -> bool:
    """Whether `return_all_scores` agrees. As in transformers, `top_k` overrides it."""
    return bool(value) or "top_k" in request or len(manifest.labels) < 2


def _multi_label(value: Any, _: Fields, manifest: Manifest) -> bool:
    return str(value).lower() in ("false", str(manifest.multi_label).lower())


_AGREES: dict[str, _Agrees] = {
    **dict.fromkeys(("normalize", "function_to_apply", "top_k", "topk"), _one_of()),
    **dict.fromkeys(
        (
            "flag",
            "labels",
            "query",
            "text_pair",
            "prompt",
            "prompt_name",
            "instruction",
            *_TOKENIZER_FIELDS,
        ),
        _one_of("", "{}", "[]"),
    ),
    **dict.fromkeys(
        ("raw_scores", "late_chunking", "is_split_into_words", "return_multivector"),
        _one_of("false"),
    ),
    **dict.fromkeys(("return_windows", "tokenize"), _one_of("false")),
    **dict.fromkeys(("window", "aggregate"), _one_of()),
    **dict.fromkeys(("add_special_tokens", "use_activation"), _one_of("true")),
    **dict.fromkeys(
        ("embedding_type", "output_dtype", "embed_dtype"), _one_of("float", "float32", "['float']")
    ),
    **dict.fromkeys(("multi_label", "multi_class"), _multi_label),
    "threshold": _one_of("0", "0.0"),
    "grouped_entities": _grouping,
    "ignore_subwords": _subwords,
    "return_all_scores": _all_scores,
}


def flattened(given: Fields) -> Fields:
    """Lift to the top level the tokenizer options that transformers' pipelines nest."""
    for name in _TOKENIZER_FIELDS:
        if isinstance(inner := given.get(name), dict) and inner.keys() <= _TOKENIZER_OPTIONS:
            for key in inner:
                if given.get(key) not in (None, inner[key]):
                    raise InvalidRequestError(f"disagrees with {name}. Give one.", field=key)
            given = {**given, **inner, name: None}
    return given


def honoured_fields(task: type[AnyTask], route_fields: Mapping[str, str]) -> dict[str, str]:
    """Berth's name for each field that is passed on to the engine."""
    own = task.options().keys() - _NOT_IN_REPLIES
    aliases = {alias: name for alias, name in _ALIASES.items() if name in own}
    return {**aliases, **{name: name for name in own}, **route_fields}


def translate(
    task: type[AnyTask], given: Fields, fields: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The request in Berth's names, and the client's name for each field. Null is left out."""
    request: dict[str, Any] = {}
    given_as = {ours: theirs for theirs, ours in fields.items()}
    for theirs, ours in fields.items():
        if (value := given.get(theirs)) is None:
            continue
        if ours in ("overflow", "truncation_side"):
            word = str(value).lower()
            value = (_OVERFLOWS if ours == "overflow" else _SIDES).get(word, word)
            if value not in choices_of(task.options()[ours]):
                continue  # `first_broken` judges it for each input.
        if ours in request and request[ours] != value:
            raise InvalidRequestError(f"disagrees with {given_as[ours]}. Give one.", field=theirs)
        request[ours], given_as[ours] = value, theirs
    if "overflow" in fields and _asks_to_truncate(given) and not asks_for_windows(request):
        request.setdefault("overflow", "truncate")
    return request, given_as


def refuse_others(
    given: Fields, honoured: Container[str], request: Fields, manifest: Manifest
) -> None:
    """Refuse a field that is not honoured, unless its value asks for what Berth does anyway."""
    for name, agrees in _AGREES.items():
        value = given.get(name)
        if value is not None and name not in honoured and not agrees(value, request, manifest):
            raise InvalidRequestError(
                "would change the answer, and this route cannot honour it for this model. "
                "Leave it out, or see /docs for Berth's own routes.",
                field=name,
            )


def _asks_to_truncate(given: Fields) -> bool:
    """Whether any field says how to truncate."""
    return any(given.get(name) is not None for name in _TRUNCATION_FIELDS)


def first_broken(
    given: Fields, prepared: Prepared[Any], truncated: Sequence[bool], side: str
) -> tuple[int, str] | None:
    """The first input that was not truncated as a field asks, and that field's name.

    A truncation option that Berth cannot honour is refused only if an input needs it.
    `side` is the end that Berth truncated.
    """
    asked = [name for name in _TRUNCATION_FIELDS if given.get(name) is not None]
    for index, longest in sorted(prepared.longest().items()) if asked else ():
        rows = encoded.rows if (encoded := prepared.encoded.get(index)) else []
        cut_side = None
        if truncated[index]:
            cut_side = "around the masks" if rows[0].mask_positions else side
        for name in asked:
            if not _obeys(name, given[name], longest, rows, cut_side):
                return index, name
    return None


def _obeys(
    name: str, value: object, longest: int, rows: Sequence[TokenSequence], cut_side: str | None
) -> bool:
    """Whether one input was read as the field asks. `cut_side` is None if nothing was cut."""
    word = str(value).lower()
    if name in _OVERFLOW_FIELDS and word in _OVERFLOWS:
        return not cut_side or _OVERFLOWS[word] == "truncate"
    if isinstance(value, int | float):
        return value == -1 or longest <= value
    if name in _LENGTH_FIELDS:
        return word.isdecimal() and len(word) < 10 and longest <= int(word)
    if word in _ONLY:
        return all(_truncated_only(row, _ONLY[word]) for row in rows if row.truncated)
    return cut_side in (None, _SIDES.get(word, word))


def _truncated_only(row: TokenSequence, text: int) -> bool:
    """Whether only this text of a pair was truncated: it is still the longer by over a token."""
    return bool((row.sources == text).sum() > (row.sources == 1 - text).sum() + 1)
