"""Which of an embedding model's prompts an input gets."""

from collections.abc import Mapping
from typing import Any

from berth.repository.manifest import Manifest, Vectors

# What models and clients call the two sides of a search.
QUERY = ("query", "search_query", "retrieval.query")
DOCUMENT = ("document", "passage", "corpus", "search_document", "retrieval.passage")


def chosen_prompt(manifest: Manifest, options: Mapping[str, Any]) -> str:
    """The text that `prompt`, `prompt_name` or `input_type` chooses, or else the default one."""
    if (prompt := options.get("prompt")) is not None:
        return str(prompt)
    prompts = manifest.all_prompts
    if (name := options.get("prompt_name")) is not None:
        return prompts.get(name, "")
    side = options.get("input_type")
    if side and (typed := prompt_of_type(side, prompts)) is not None:
        return typed
    return prompts.get(manifest.vectors.default_prompt, "") if manifest.vectors else ""


def side_of(input_type: str) -> str:
    """`query` or `document` for any of their names. Any other type is returned as it is."""
    return next((names[0] for names in (QUERY, DOCUMENT) if input_type in names), input_type)


def chosen_route(vectors: Vectors, options: Mapping[str, Any]) -> int | None:
    """The part of a Router's output that `input_type` or `prompt_name` chooses, if it has one."""
    if not (routes := vectors.routes):
        return 0
    name = options.get("input_type") or ""
    # A query's prompt on the documents' route would give a vector that matches nothing.
    if not name and side_of(options.get("prompt_name") or "") in (QUERY[0], DOCUMENT[0]):
        name = options["prompt_name"]
    return routes.get(name, routes.get(side_of(name)))


def prompt_of_type(input_type: str, prompts: Mapping[str, str]) -> str | None:
    """The prompt that `input_type` chooses. None if the model does not tell the sides apart.

    A model may have a prompt for one side alone, as BGE has for queries. The other side has none.
    """
    side = next((names for names in (QUERY, DOCUMENT) if input_type in names), ())
    # sentence-transformers saves an empty prompt for each side that has none.
    if prompt := next(filter(None, map(prompts.get, (input_type, *side))), None):
        return prompt
    is_known = any(map(prompts.get, (*QUERY, *DOCUMENT))) if side else input_type in prompts
    return "" if is_known else None
