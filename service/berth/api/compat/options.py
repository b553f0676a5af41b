"""Fields that are not a route's own, but would change its answer: each is honoured or refused.

They are Berth's own options, and those of transformers' pipelines, TEI, vLLM, Jina and Voyage.
Clients send many by default, so a value that asks for what Berth does anyway passes.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any

from berth.errors import InvalidRequestError
from berth.repository.manifest import Manifest, Vectors
from berth.tasks import AnyTask

_ALIASES = {"normalized": "normalize", "output_dimension": "dimensions"}
# `threshold` changes only a field that no other service's reply has.
_NOT_PASSED_ON = {"model", "inputs", "threshold"}

_OVERFLOW_FIELDS = ("overflow", "truncate", "truncation")
_OVERFLOWS = {
    **dict.fromkeys(("truncate", "true", "1", "end", "longest_first"), "truncate"),
    **dict.fromkeys(("error", "false", "0", "none", "do_not_truncate"), "error"),
    "window": "window",
}

_NoEffect = Callable[[Any, Manifest], bool]


def _one_of(*values: str) -> _NoEffect:
    return lambda value, _: str(value).lower() in values


def _no_shorter(length: Any, manifest: Manifest) -> bool:
    return isinstance(length, int) and (length == -1 or length >= manifest.limits.max_length)


def _is_own_side(side: Any, manifest: Manifest) -> bool:
    return str(side).lower() == manifest.tokenizing.truncation_side


def _has_no_prompts(_: Any, manifest: Manifest) -> bool:
    return not any((manifest.vectors or Vectors()).prompts.values())


_FALSE, _TRUE, _EMPTY = _one_of("false"), _one_of("true"), _one_of("", "{}", "[]")

_NO_EFFECT: dict[str, _NoEffect] = {
    **dict.fromkeys(("normalize", "function_to_apply", "threshold", "top_k", "topk"), _one_of()),
    **dict.fromkeys(("labels", "query", "text_pair", "prompt", "prompt_name"), _EMPTY),
    **dict.fromkeys(("instruction", "tokenizer_kwargs", "tokenize_kwargs"), _EMPTY),
    **dict.fromkeys(("raw_scores", "multi_label", "multi_class", "late_chunking"), _FALSE),
    **dict.fromkeys(("is_split_into_words", "return_multivector"), _FALSE),
    **dict.fromkeys(("add_special_tokens", "use_activation", "return_all_scores"), _TRUE),
    **dict.fromkeys(("grouped_entities", "ignore_subwords"), _TRUE),
    **dict.fromkeys(("max_length", "truncate_prompt_tokens"), _no_shorter),
    # These choose a prompt, which here is what prompt_name does.
    **dict.fromkeys(("input_type", "task"), _has_no_prompts),
    **dict.fromkeys(("truncation_direction", "truncation_side"), _is_own_side),
    **dict.fromkeys(
        ("embedding_type", "output_dtype", "embed_dtype"), _one_of("float", "float32", "['float']")
    ),
}


def honoured_fields(task: type[AnyTask], route_fields: Mapping[str, str]) -> dict[str, str]:
    """Berth's name for each field that is passed on to the engine."""
    own = task.request_type.model_fields.keys() - _NOT_PASSED_ON
    return {
        **{name: name for name in own},
        **{alias: name for alias, name in _ALIASES.items() if name in own},
        **dict.fromkeys(_OVERFLOW_FIELDS, "overflow"),
        **route_fields,
    }


def translate(
    given: Mapping[str, Any], fields: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The request in Berth's names, and the client's name for each field. Null is left out."""
    request: dict[str, Any] = {}
    given_as = {ours: theirs for theirs, ours in fields.items()}
    for theirs, ours in fields.items():
        if (value := given.get(theirs)) is None:
            continue
        if ours == "overflow" and not (value := _OVERFLOWS.get(str(value).lower())):
            raise refusal(theirs)
        if ours in request and request[ours] != value:
            raise InvalidRequestError(f"{theirs}: disagrees with {given_as[ours]}. Give only one.")
        request[ours], given_as[ours] = value, theirs
    return request, given_as


def refuse_others(given: Mapping[str, Any], fields: Container[str], manifest: Manifest) -> None:
    for name, has_no_effect in _NO_EFFECT.items():
        value = given.get(name)
        if value is not None and name not in fields and not has_no_effect(value, manifest):
            raise refusal(name)


def refusal(name: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{name}: would change the answer, and this route cannot honour it for this model. "
        "Leave it out, or see /docs for Berth's own routes."
    )
